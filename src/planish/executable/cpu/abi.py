"""How the runtime, the thread pool and generated kernels talk. Every word is 8 bytes.

A kernel is `void kernel(entry, bases, first_unit, end_unit, scratch)`. Its `entry` is the same for
every call of one shape; `bases` holds what differs from call to call.
"""

import enum

KERNEL_NAME = "kernel"
CACHE_LINE = 64
LINE_FLOATS = CACHE_LINE // 4
SCRATCH_BYTES = 4 << 20
"""For each thread."""
ZERO_BYTES = 16 << 10


class Entry(enum.IntEnum):
    """The words of a launch's entry."""

    length = 0
    function = 1
    units = 2
    tasks = 3
    """How many runs of units the threads share out."""
    fault_tag = 4
    helper = 5
    """The address of a routine that kernels share, if this one needs any."""
    arguments = 6
    """From here: a base's number and a byte offset for each buffer, then sizes, then settings."""


class Base(enum.IntEnum):
    """The words of `bases`."""

    fault = 0
    """Zero, or a failed check's `Fault` plus its launch's `fault_tag`."""
    scratch = 1
    zeros = 2
    absolute = 3
    """Always null, for weights, whose offsets are addresses."""
    arena = 4
    tensors = 5
    """From here: the segment's inputs, then its results."""
