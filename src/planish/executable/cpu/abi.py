"""How the runtime, the thread pool and generated code talk. Every word is 8 bytes.

A segment's entry function, `void entry(frame, values)`, works out all that depends on sizes.
`void run(header, frames, trips, values)` calls it, fills in the table of launches, and runs them.
A kernel is `void kernel(launch, bases, first_unit, end_unit, scratch)`.

A frame holds what differs from call to call: the count of threads, the segment's sizes, and then
the `Base` words.
"""

import enum

KERNEL_NAME = "kernel"
"""The one function that each object exports."""
CACHE_LINE = 64
LINE_FLOATS = CACHE_LINE // 4
SCRATCH_BYTES = 4 << 20
"""For each thread."""
ZERO_BYTES = 16 << 10
FAULT_TAG_STEP = 16


class Status(enum.IntEnum):
    """The first of the values that an entry or a guard function writes."""

    ok = 0
    too_large = 1
    guard_failed = 2
    requirement_failed = 3


class Header(enum.IntEnum):
    """The words that describe a loaded segment to `run`.

    Word `n` of the table of launches is `constants[n] + values[picks[n]]`. It follows the values.
    """

    pool = 0
    entry = 1
    constants = 2
    picks = 3
    table_words = 4
    value_words = 5
    frame_words = 6
    first_base = 7
    """Where a frame's `Base` words start."""
    launches = 8
    clock = 9
    """Null, or two words of time for the start and for the end of each launch."""
    handles = 10
    """How many `Base` words, from the arena's on, are handles that `run` turns into addresses."""
    data_field = 11
    """The offset of the address within a handle, such as a NumPy array or a DLTensor."""


class LaunchWord(enum.IntEnum):
    """The words of one launch in the table."""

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


# The thread pool's shared state, in words. Different threads write to different cache lines.
MOST_THREADS, MOST_CALLERS = 256, 64
LINE = 16
CALLERS, OWNERS, SEATS = 0, LINE, LINE + MOST_THREADS
"""A bit for each caller; for each worker, its caller's seat or 0; a line for each worker from
number 1 on, and then one for each caller."""
TICKET, PENDING, LAUNCH, BASES, CALLER, THREADS, ASLEEP, NUMBER, SCRATCH = range(9)
"""Within a seat. A ticket is the next task plus the end shifted left by 32. The words after it say
how many of its tasks have not finished, and whose they are."""
STOP, SEMAPHORE = 9, 10
"""A worker ends if it is woken with `STOP` set. The semaphore takes the rest of the seat."""
POOL_BYTES = (SEATS + (MOST_THREADS + MOST_CALLERS) * LINE) * 8
