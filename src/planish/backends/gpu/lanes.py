# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Triton functions that generated kernels call. Rows are reduced and scanned along axis 1."""

import triton.language as tl
from triton.runtime import JITFunction


@JITFunction
def _add(a, b):
    return a + b


@JITFunction
def _mul(a, b):
    return a * b


@JITFunction
def _min(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@JITFunction
def _max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@JITFunction
def reduce_add(x):
    return tl.reduce(x, 1, _add, keep_dims=True)


@JITFunction
def reduce_mul(x):
    return tl.reduce(x, 1, _mul, keep_dims=True)


@JITFunction
def reduce_min(x):
    return tl.reduce(x, 1, _min, keep_dims=True)


@JITFunction
def reduce_max(x):
    return tl.reduce(x, 1, _max, keep_dims=True)


@JITFunction
def scan_add(x):
    return tl.associative_scan(x, 1, _add)


@JITFunction
def scan_mul(x):
    return tl.associative_scan(x, 1, _mul)


@JITFunction
def scan_min(x):
    return tl.associative_scan(x, 1, _min)


@JITFunction
def scan_max(x):
    return tl.associative_scan(x, 1, _max)


@JITFunction
def highest(x):
    return tl.reduce(x, None, _max)


@JITFunction
def prefetch(address, live):
    """Ask for lines to be brought into the L2 cache. NVIDIA only."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [address.to(tl.int64), live.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
