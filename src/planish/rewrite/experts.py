"""Lets a pass treat the weights that a grouped matmul picks by expert as a batch of weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planish.ir import dims
from planish.ir.dims import Index
from planish.ir.expr import Computed, Expr
from planish.ir.reductions import Dot, Roles
from planish.ir.terms import rewrite, substitute, walk
from planish.rewrite.uses import Uses


def with_weights(
    uses: Uses, dot: Dot, axes: Sequence[Index], change: Callable[[Dot, Roles], Expr | None]
) -> Expr | None:
    """Offer a matmul to `change` if its right operand is weights, or one expert's of them.

    `change` sees the choice of the expert as an index of the batch. The left operand does not
    depend on that index, and the weights need not depend on the rest of the batch.
    """
    batch, rows, columns = dot.roles(axes)
    terms = walk(dot.right, enter=lambda x: x.reads_memory)
    picks = [x for x in terms if isinstance(x, Computed) and not uses.is_weight(x.source)]
    if not all(x.variables.isdisjoint([*columns, *dot.over]) for x in picks):
        return None
    experts = dict(zip(picks, dims.fresh_indices(x.extent for x in picks), strict=True))
    right = rewrite(dot.right, lambda x, _: experts.get(x)) if picks else dot.right
    if not uses.is_weight(right):
        return None
    roles = Roles((*batch, *dims.indices_in(experts.values())), rows, columns)
    lifted = dot.rebuild([dot.left, right]) if picks else dot
    assert isinstance(lifted, Dot)
    changed = change(lifted, roles)
    back = {index: pick for pick, index in experts.items() if isinstance(index, Index)}
    return None if changed is None else substitute(changed, back)
