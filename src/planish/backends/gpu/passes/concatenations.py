"""Has matmuls and attention write straight into the concatenation of their results."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index, with_item
from planish.ir.expr import TRUE, Apply, Expr, Load, Select, Value
from planish.ir.graph import Compute, FirstPiece, Graph, Map, Segment, SliceUpdate
from planish.ir.reductions import anchor_of
from planish.ir.scalar import Op
from planish.ir.terms import substitute
from planish.rewrite.rewriter import Rewriter
from planish.rewrite.uses import Uses


def concatenate_in_place(graph: Graph) -> Graph:
    """Each piece becomes an update in place. One that its maker cannot write is copied."""
    return Rewriter(graph).replace_nodes(Segment, _in_place)


def _in_place(segment: Segment) -> Segment | None:
    uses = Uses(Graph(segment.inputs, segment.nodes, segment.results))
    pieces: dict[Compute, list[SliceUpdate]] = {}
    for node in () if segment.prepares else segment.nodes:
        if isinstance(node, Map) and node.output not in uses.pinned:
            pieces |= _pieces_of(node, uses)
    if not pieces:
        return None
    nodes, begun = list[Compute](), set[Value]()
    for node in segment.nodes:
        nodes += [] if node in pieces else [node]
        for piece in pieces.get(node, ()):
            nodes.append(piece if piece.output in begun else _as_first(piece))
            begun.add(piece.output)
    return replace(segment, nodes=tuple(nodes))


def _as_first(x: SliceUpdate) -> FirstPiece:
    nothing = expr.const(0, x.update.dtype)
    return FirstPiece(x.output, nothing, x.over, x.target, x.update, TRUE, None, origins=x.origins)


def _pieces_of(node: Map, uses: Uses) -> dict[Compute, list[SliceUpdate]]:
    """Return the updates that take the place of a concatenation, and of its pieces' makers."""
    axis, cuts = _cuts(node)
    if axis is None:
        return {}
    output, whole = node.output, Load(node.output, node.axes, TRUE)
    found: dict[Compute, list[SliceUpdate]] = {node: []}
    copied = 0
    for start, stop in pairwise(cuts):
        shape = with_item(output.shape, axis.number, stop - start)
        index = dims.fresh_indices(shape)
        target = with_item(index, axis.number, index[axis.number] + start)
        moves: dict[Dim, Dim] = {a: b for a, b in zip(node.axes, target, strict=True) if a != 0}
        element, owner = substitute(node.body, moves), node
        maker = _maker(element, index, shape, uses)
        reads = [x for x in node.loads if maker and x.value is maker.output]
        if maker and maker.output.dtype is output.dtype and len(reads) == 1:
            at = row_major.unflatten(row_major.flatten(maker.axes, maker.output.shape), shape)
            index, element, owner = maker.axes, maker.body, maker
            target = with_item(at, axis.number, at[axis.number] + start)
        else:
            copied += stop - start
        parts = dims.indices_in(index), target, element, TRUE, None
        update = SliceUpdate(output, whole, *parts, origins=owner.origins)
        found.setdefault(owner, []).append(update)
    return found if len(found[node]) <= 1 and 2 * copied <= cuts[-1] else {}


def _cuts(node: Map) -> tuple[Index | None, list[int]]:
    """If it joins pieces along an axis of fixed length, return that and where the pieces end."""
    body, axes, cuts = node.body, set[object](), [0]
    while isinstance(body, Select) and isinstance(test := body.condition, Apply):
        if test.op is not Op.lt:
            break
        axis, cut = map(expr.as_dim, test.operands)
        if not isinstance(cut, int) or cut <= cuts[-1]:
            break
        axes.add(axis)
        cuts.append(cut)
        body = body.otherwise
    match [*axes]:
        case [Index(extent=int(extent)) as axis] if extent > cuts[-1] and not node.body.loops:
            return axis, [*cuts, extent]
    return None, []


def _maker(element: Expr, index: dims.Shape, shape: dims.Shape, uses: Uses) -> Map | None:
    """Return the matmul or attention whose result, reshaped, is a piece and nothing else."""
    if not (isinstance(element, Load) and element.mask is TRUE and uses.only_user(element.value)):
        return None
    value, maker = element.value, uses.graph.producers.get(element.value)
    offset = dims.recombine(row_major.flatten(element.index, value.shape))
    is_reshape = offset == row_major.flatten(index, shape) and value.size == dims.product(shape)
    is_anchored = isinstance(maker, Map) and anchor_of(maker.body) is not None
    return maker if isinstance(maker, Map) and is_reshape and is_anchored else None
