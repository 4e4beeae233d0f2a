"""Matmuls by cuBLASLt, which can also scale, add a bias and a residual, and apply a GELU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations, product
from typing import Any, cast

from planish.backends.gpu.codegen.arithmetic import without_scale
from planish.backends.gpu.codegen.emitter import stand_in
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.libraries.epilogue import HALF, Epilogue, least_work, may_round
from planish.backends.gpu.libraries.views import HALVES, Axis, is_even, view_of, with_index_split
from planish.backends.kernel import Kernel, by_falling_stride, offset_of
from planish.executable.gpu.candidates import Candidate
from planish.executable.gpu.libraries import Matmul, View
from planish.ir import dims
from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Expr
from planish.ir.reductions import Dot, Tf32Dot, anchor_of, reductions_in
from planish.ir.scalar import Op
from planish.ir.terms import swapped, walk
from planish.ops.nn.activations import gelu_tanh

_FLOAT8 = DType.float8_e4m3fn
_RANKS = 3
"""The library's first suggestion is often not its fastest."""
_ROWS_PER_READ = 16
"""Fewer rows take about as long as so many, for the weights are read all the same."""
_LEAST_DEPTH = 1024
"""With shorter sums, an epilogue's pass over memory costs more than the library can gain."""


def candidates(job: KernelJob, anchor: Dot) -> list[Candidate]:
    # A piece of a concatenation has gaps between its items, which one index may count through.
    job = replace(job, kernel=with_index_split(job.kernel, job.kernel.target))
    anchor = cast(Dot, anchor_of(job.kernel.body))
    kernel, dtype = job.kernel, anchor.precision
    batch, rows, columns = anchor.roles(kernel.indices)
    if dtype not in (*HALVES, DType.float32, _FLOAT8) or not columns:
        return []
    height = dims.maximum(dims.extent_of(rows), _ROWS_PER_READ)
    work = dims.extent_of([*batch, *columns]) * height * anchor.extent
    work *= 4 if dtype is DType.float32 else 1  # It takes longer.
    guard = work - least_work(kernel)
    if anchor.dtype is not DType.float32 or (isinstance(guard, int) and guard < 0):
        return []
    narrow = HALVES if dtype is _FLOAT8 else [dtype]
    stored = next((x for x in narrow if may_round(kernel, x)), DType.float32)
    depth = by_falling_stride(anchor.over, anchor.left)
    dots = [x for x in reductions_in(kernel.body) if isinstance(x, Dot)]
    if len(dots) > 2:
        return []
    # Rows that are not evenly spaced, as those of a slice of each item, count as batch.
    offset = offset_of(kernel.target)
    cuts = sorted(range(max(len(rows), 1)), key=lambda cut: not is_even(offset, rows[cut:]))
    for cut, halves in product(cuts, permutations(dots)):
        outer = (*batch, *rows[:cut]), rows[cut:]
        left = view_of(kernel, anchor.left, dtype, [*outer, depth])
        rights = [view_of(kernel, x.right, dtype, [outer[0], depth, columns]) for x in halves]
        right = _side_by_side(rights) if all(x.left is anchor.left for x in dots) else None
        if left and right and 1 in left.strides[1:] and 1 in right.strides[1:]:
            break
    else:
        return []
    part, options = _fused(kernel, anchor, stored, (*outer, columns))
    parts, wide = [part], columns
    if len(dots) == 2:
        parts, wide, options = [*halves], (HALF, *columns), {}
    if dtype is _FLOAT8 and (stored not in HALVES or "column_scales" not in options):
        return []
    epilogue = Epilogue(job, parts, [*batch, *rows, *wide], stored, [*outer, wide])
    if epilogue.is_needed and dims.estimate(anchor.extent, _LEAST_DEPTH) < _LEAST_DEPTH:
        return []
    options["tf32"] = isinstance(anchor, Tf32Dot)
    call = Matmul(epilogue.out([*outer, wide]), left, right, **options)
    ranks = range(1 if kernel.symbols or dtype is _FLOAT8 else _RANKS)
    return [epilogue.after(replace(call, rank=rank), guard) for rank in ranks]


def _side_by_side(views: Sequence[View | None]) -> View | None:
    """Return one matrix, or the two halves of a gate as one."""
    match views:
        case [view]:
            return view
        case [View() as a, b] if b == replace(a, start=a.start + a.shape[2] * a.strides[2]):
            return replace(a, shape=(*a.shape[:2], 2 * a.shape[2]))
    return None


def _fused(
    kernel: Kernel, dot: Dot, stored: DType, axes: tuple[Axis, ...]
) -> tuple[Expr, dict[str, Any]]:
    """Return as much of the body around `dot` as the library can compute, and how it does."""
    terms = [term for term in walk(kernel.body) if isinstance(term, Apply)]

    def holds_every_use(larger: Expr) -> bool:
        return dot not in reductions_in(swapped(kernel.body, larger, stand_in(dot.dtype)))

    def user_of(part: Expr) -> Apply | None:
        return next((x for x in terms if part in x.operands and holds_every_use(x)), None)

    part: Expr = dot
    options: dict[str, Any] = {}
    while (user := user_of(part)) is not None and without_scale(user)[0] is dot:
        part, options["scale"] = user, without_scale(user)[1]
    if dot.precision is _FLOAT8:
        for name, axis in (("column_scales", axes[2]), ("row_scales", axes[1])):
            if (user := user_of(part)) is None or user.op is not Op.mul:
                return dot, {}
            scales = view_of(kernel, user.operands[user.operands[0] is part], DType.float32, [axis])
            if scales is None or scales.strides != (1,):
                return dot, {}
            part, options[name] = user, scales
    while (user := user_of(part)) is not None and user.op is Op.add:
        other = user.operands[user.operands[0] is part]
        bias = view_of(kernel, other, stored, axes[2:])
        name, view = ("bias", bias) if bias else ("addend", view_of(kernel, other, stored, axes))
        if view is None or name in options or view.strides[-1] != 1 or 0 in view.strides[1:]:
            break
        part, options[name] = user, view
    # The library's tanh is exact enough for bfloat16 alone.
    is_gelu = stored is DType.bfloat16 and gelu_tanh(part) in terms and "addend" not in options
    if is_gelu and holds_every_use(gelu_tanh(part)):
        return gelu_tanh(part), options | {"gelu": True}
    return part, options
