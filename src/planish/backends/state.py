"""Lowers the updates of a segment's state, so that one set of kernels serves a copy and a donation.

Each update becomes a fill, of as many rows as the call asks for, and then a write in place. Where
a cache grows, its strides come from its capacity. `runtime/state.py` chooses those sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from planish.backends.kernel import Launch
from planish.ir import dims, expr
from planish.ir.dims import Index, with_item
from planish.ir.expr import TRUE, Value
from planish.ir.graph import Compute, Graph, Scatter, Segment, SliceUpdate, State
from planish.ir.terms import substitute
from planish.rewrite.rewriter import Rewriter, load_from


def launches_of(
    segment: Segment, lower: Callable[[Sequence[Compute]], Iterable[Launch]]
) -> Iterator[Launch]:
    """Yield a segment's launches, given how a device lowers plain nodes."""
    rewriter = Rewriter(Graph(segment.inputs, segment.nodes, segment.results))
    state_of = {new: state for state in segment.states for _, new in state.pairs}
    padded: dict[Value, Value] = {}
    for state in segment.states:
        for pair in state.pairs:
            for value, capacity in zip(pair, state.capacities, strict=False):
                padded[value] = replace(value, shape=with_item(value.shape, state.axis, capacity))
                rewriter.redirect(value, partial(load_from, padded[value]))
    originals: dict[Compute, Compute] = {}
    for original in segment.nodes:
        node = rewriter.redirected(original)
        if isinstance(node, Scatter) and node.output in state_of and not node.in_place:
            output = padded.get(node.output, node.output)
            body = expr.Load(output, dims.axes(output.shape), TRUE)
            for part in (_fill(node, state_of[node.output]), node):
                originals[replace(part, output=output, body=body)] = original
        else:
            originals[node] = original
    plain = {new: old for old, new in padded.items()}
    for launch in lower([*originals]):
        values = tuple(plain.get(value, value) for value in launch.values)
        yield replace(launch, values=values, node=originals[launch.node])


def _fill(node: Scatter, state: State) -> SliceUpdate:
    """Return a node whose updates are the last `filled` rows of what `node` starts from."""
    shape, axis = node.output.shape, state.axis
    index = dims.fresh_indices(with_item(shape, axis, state.filled))
    target = with_item(index, axis, shape[axis] - state.filled + index[axis])
    pairs = zip(node.axes, target, strict=True)
    element = substitute(node.body, {old: new for old, new in pairs if isinstance(old, Index)})
    return SliceUpdate(node.output, node.body, dims.indices_in(index), target, element, TRUE, None)
