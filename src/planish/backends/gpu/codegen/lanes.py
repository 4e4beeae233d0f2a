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
def lowest(x):
    return tl.reduce(x, None, _min)


@JITFunction
def flushed_exp2(x):
    """One instruction, where keeping subnormal results takes four. NVIDIA only."""
    return tl.inline_asm_elementwise(
        "ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1
    )


@JITFunction
def prefetch(start, length, share):
    """Have one thread ask for this program's share of some bytes to be cached. NVIDIA only."""
    first = tl.program_id(0) * share
    count = tl.minimum(share, length - first).to(tl.int32)
    tl.inline_asm_elementwise(
        """{
            .reg .pred asks;
            mov.u32 $0, %tid.x;
            setp.eq.u32 asks, $0, 0;
            setp.gt.and.s32 asks, $2, 0, asks;
            @asks cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=&r,l,r",
        [(start + first).to(tl.int64), count],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
