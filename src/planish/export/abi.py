"""How a driver and the code around it talk. Every word is 8 bytes.

A driver is `void drive(call, inputs, image, tables, weights)`. `inputs` is an array of `Tensor`s.
The last three are the addresses of its kernels, of `Driver.tables`, and of what the weights'
offsets count from.
"""

import enum

MESSAGE_BYTES = 1024
SEQUENCE = -1
"""The rank of a `Tensor` that holds others."""
LASTING = 1 << 62
"""The count of references of a tensor that is not the driver's to free."""


class Result(enum.IntEnum):
    """How a call ended. The C library's functions return these."""

    ok = 0
    invalid_input = 1
    run_failed = 2
    out_of_memory = 3
    unsupported_processor = 4
    not_compiled = 5
    """A guard failed, so the inputs need another variant. No output has been made."""


class Instance(enum.IntEnum):
    """What all the calls of an open program share."""

    pool = 0
    threads = 1
    lock = 2
    workspaces = 3
    """The first of those that no call is using."""


class Workspace(enum.IntEnum):
    """The memory of one call at a time. Each buffer is an address, and then its capacity."""

    next = 0
    scratch = 1
    zeros = 3
    values = 5
    arena = 7
    words = 9


class CallState(enum.IntEnum):
    """What one call in progress holds."""

    instance = 0
    workspace = 1
    make_output = 2
    """`void *make_output(call, number, rank, shape)`. It sets the result if it fails."""
    context = 3
    """For `make_output`."""
    result = 4
    message = 5
    """From here: `MESSAGE_BYTES` of text."""


class Tensor(enum.IntEnum):
    references = 0
    data = 1
    rank = 2
    shape = 3
    """The address of the sizes."""
