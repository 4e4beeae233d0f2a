"""16-bit attention by cuDNN, with no mask or a causal one. Any other mask keeps to our kernel."""

from __future__ import annotations

from dataclasses import replace

from planish.backends.gpu.codegen.arithmetic import without_scale
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.libraries.epilogue import LEAST_WORK, Epilogue, may_round
from planish.backends.gpu.libraries.views import HALVES, view_of, with_index_split
from planish.backends.kernel import stride_in
from planish.executable.gpu.candidates import Candidate
from planish.executable.gpu.libraries import Attention
from planish.ir import dims
from planish.ir.reductions import Attend, Zeroed, anchor_of

LEAST_DYNAMIC_WORK = 1 << 36
"""cuDNN plans afresh for each new size, which only a long kernel makes up for."""
_FEWEST_TOKENS = 64


def candidates(job: KernelJob, attend: Attend) -> list[Candidate]:
    # Grouped keys are read at `head // n`.
    dtype, kernel = attend.precision, with_index_split(job.kernel, attend.product.right)
    anchor = anchor_of(kernel.body)
    assert isinstance(anchor, Attend)
    attend, (batch, rows, columns) = anchor, anchor.roles(kernel.indices)
    score, scale = without_scale(attend.score)
    dot = attend.product
    if score is not dot or not rows or attend.zeroed is Zeroed.every_nan:
        return []
    if dtype not in HALVES or dot.precision is not dtype or not may_round(kernel, dtype):
        return []
    token = max(rows, key=lambda i: (attend.is_causal(i), dims.estimate(i.extent, 1 << 12)))
    causal = attend.is_causal(token)
    work = dims.extent_of(kernel.indices) * attend.extent
    guards = (
        work - (LEAST_DYNAMIC_WORK if kernel.symbols else LEAST_WORK // 2),
        *(extent - _FEWEST_TOKENS for extent in (token.extent, attend.extent)),
    )
    # A causal model's length changes from prompt to prompt.
    is_unsuited = (attend.bounds and not causal) or (causal and kernel.symbols)
    if is_unsuited or any(isinstance(guard, int) and guard < 0 for guard in guards):
        return []
    (query, a), (key, b) = map(without_scale, dot.children)
    sharing = [index for index in rows if index is not token]
    for cut in reversed(range(len(batch) + 1)):
        items, heads = batch[: len(batch) - cut], batch[len(batch) - cut :]
        outer = [items, [*heads, *sharing], [token]]
        q = view_of(kernel, query, dtype, [*outer, dot.over])
        k = view_of(kernel, key, dtype, [items, heads, attend.over, dot.over])
        v = view_of(kernel, attend.value, dtype, [items, heads, attend.over, columns])
        if q and k and v and q.strides[-1] == k.strides[-1] == v.strides[-1] == 1:
            # cuDNN lays its result out as the query is.
            stride = stride_in(query, kernel.indices)
            ordered = sorted(filter(None, outer), key=lambda axis: -stride(axis[-1]))
            order = [index for axis in (*ordered, columns) for index in axis]
            epilogue = Epilogue(replace(job, kernel=kernel), [attend], order, dtype)
            call = Attention(epilogue.out([*outer, columns]), q, k, v, scale * a * b, causal)
            return [epilogue.after(call, *guards)]
    return []
