"""Linear attention and the gated delta rule: a matrix of state that each token updates."""

from __future__ import annotations

from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import require_rank, same_shape
from planish.ops.core import control
from planish.ops.core.elementwise import broadcast_to, cast, pointwise
from planish.ops.core.views import move_axis, unsqueeze

_STATE = DType.float32


def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    decay: Tensor | None,
    rate: Tensor | None,
    scale: float | None = None,
    window: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last state, in float32.

    Tokens are [batch, time, heads, features], and the state is [batch, heads, key features, value
    features]. Fewer heads are shared by runs of neighbours. `decay` is the logarithm of what is
    kept of the state. With a `rate`, the state moves that far towards the value: the delta rule.
    With a `window`, the states after so many last tokens are stacked, behind zeros if need be.
    """
    for x in (query, key, value, state):
        require_rank(x, 4, 4)
    graph, (batch, steps, heads, width), depth = query.graph, value.shape, key.shape[3]
    shown = dims.maximum(query.shape[2], heads)
    same_shape(
        graph, state.shape, (batch, heads, depth, width), "the shapes of a state and its use"
    )
    for x in (query, key):
        same_shape(graph, (*x.shape[:2], x.shape[3]), (batch, steps, depth), "the sizes of tokens")
    for few, many in ((key.shape[2], heads), (query.shape[2], shown), (heads, shown)):
        graph.require(expr.equal(dims.mod(many, few), 0), "{} heads cannot share {}", many, few)
    query, key, value, state = (cast(x, _STATE) for x in (query, key, value, state))
    kept = decay and pointwise(lambda a: expr.apply(Op.exp, a), cast(decay, _STATE))
    kept = kept and broadcast_to(kept, (batch, steps, heads, depth))
    rate = rate and broadcast_to(cast(rate, _STATE), (batch, steps, heads, 1))
    factor = 1 / expr.apply(Op.sqrt, expr.as_expr(depth, _STATE)) if scale is None else scale

    def shared(head: Dim, few: Dim, many: Dim) -> Dim:
        return dims.floordiv(head, dims.floordiv(many, few))

    def step(time: Dim, old: Tensor, *recent: Tensor) -> control.LoopStep:
        def key_at(item: Dim, head: Dim, k: Dim) -> Expr:
            return key[item, time, shared(head, key.shape[2], heads), k]

        def decayed(item: Dim, head: Dim, k: Dim, v: Dim) -> Expr:
            return old[item, head, k, v] * (1 if kept is None else kept[item, time, head, k])

        def change(item: Dim, head: Dim, v: Dim) -> Expr:
            if rate is None:
                return value[item, time, head, v]
            recalled = reductions.reduce(
                Op.add, [depth], lambda k: decayed(item, head, k, v) * key_at(item, head, k)
            )
            return (value[item, time, head, v] - recalled) * rate[item, time, head, 0]

        def updated(item: Dim, head: Dim, k: Dim, v: Dim) -> Expr:
            return decayed(item, head, k, v) + key_at(item, head, k) * changes[item, head, v]

        def output(item: Dim, head: Dim, v: Dim) -> Expr:
            asking, asked = (shared(head, few, shown) for few in (query.shape[2], heads))
            return factor * reductions.reduce(
                Op.add, [depth], lambda k: query[item, time, asking, k] * new[item, asked, k, v]
            )

        def shifted(slot: Dim, *index: Dim) -> Expr:
            return expr.branch(expr.less(slot + 1, window), recent[0][slot + 1, *index], new[index])

        changes = graph.map((batch, heads, width), _STATE, change)
        new = graph.map(old.shape, _STATE, updated)
        carried = [new, *(graph.map(x.shape, _STATE, shifted) for x in recent)]
        return control.LoopStep(carried, [graph.map((batch, shown, width), _STATE, output)])

    def only_last(slot: Dim, *index: Dim) -> Expr:
        return expr.select(expr.equal(steps, 0) & expr.equal(slot, window - 1), state[index], 0)

    start = [state, *([graph.map((window, *state.shape), _STATE, only_last)] if window else [])]
    if graph.decide(expr.equal(steps, 1), likely=False):  # Decoding needs no loop.
        only = step(0, *start)
        return unsqueeze(only.stacked[0], [1]), only.carried[-1]
    carried, [outputs] = control.loop(graph, steps, start, step)
    return move_axis(outputs, 0, 1), carried[-1]
