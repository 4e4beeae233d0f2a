"""Makes one kernel, with two results, of a row's scale and of the row divided by it.

That is how activations are quantised to float8. The norm or activation before them joins too.
"""

from __future__ import annotations

from planish.backends.gpu.passes.residuals import inlined
from planish.ir import dims, expr
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import anchor_of, reductions_in
from planish.rewrite.analysis import has_checks
from planish.rewrite.uses import Uses

_LONGEST_ROW = 1 << 14
_MOST_LEVELS = 64


def fuse_row_scales(graph: Graph) -> Graph:
    """Put the scale right before its user, which computes it afresh: see `paired_launches`."""
    uses = Uses(graph)

    def plain_map(value: expr.Value) -> Map | None:
        node = graph.producers.get(value)
        is_plain = (
            isinstance(node, Map) and anchor_of(node.body) is None and not has_checks(node.body)
        )
        return node if isinstance(node, Map) and is_plain and value not in uses.weights else None

    def paired(scale: Map, user: Map) -> list[Map] | None:
        row = user.axes[:-1]
        loads = [load for load in user.loads if load.value is scale.output]
        if loads != [expr.load(scale.output, row)] or not _is_by_row(scale, user):
            return None
        for source in filter(None, map(plain_map, scale.inputs)):
            is_own = uses.users[source.output] == [scale, user] and source.output not in uses.pinned
            if (
                is_own
                and source.body.height <= _MOST_LEVELS
                and source.output.size == user.output.size
            ):
                both = inlined(source, scale), inlined(source, user)
                if all(_is_by_row(x, user) for x in both):
                    return [both[0], inlined(*both)]
        return [scale, inlined(scale, user)]

    changes: dict[Node, list[Map]] = {}
    for node in graph.nodes:
        if not (isinstance(node, Map) and node.output.dtype.bits == 8 and not node.body.loops):
            continue
        for scale in filter(None, map(plain_map, node.inputs)):
            is_shaped = scale.output.shape == node.output.shape[:-1] != () and scale.body.loops
            if is_shaped and uses.users[scale.output][0] is node and (pair := paired(scale, node)):
                changes[scale], changes[node] = [], pair
                break
    return graph.with_nodes(x for node in graph.nodes for x in changes.get(node, [node]))


def _is_by_row(node: Map, user: Map) -> bool:
    """Tell whether each of its reductions runs once along a row that fits in registers."""
    row, length = frozenset(dims.indices_in(user.axes[:-1])), user.output.shape[-1]
    return dims.at_most(length, _LONGEST_ROW) and all(
        x.extent == length and frozenset(dims.indices_in(x.variables)) == row
        for x in reductions_in(node.body)
    )
