"""Two passes that make a small write to a large temporary cost only what it writes.

`isolate_updates` gives such a write the form of a `Scatter` that does not read the tensor, and
`update_in_place` then gives it the tensor's buffer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from planish.ir import dims, expr
from planish.ir.dims import Dim, Index, Shape
from planish.ir.expr import TRUE, Apply, Expr, Load, Select, Value, loads_in
from planish.ir.graph import Append, Compute, Graph, Map, Scatter, Segment, SliceUpdate
from planish.ir.scalar import Op
from planish.ir.terms import substitute, variables_of
from planish.rewrite.analysis import has_checks
from planish.rewrite.rewriter import Rewriter, load_from
from planish.rewrite.uses import Uses

_TYPICAL_SIZE = 256
_FEWEST_ELEMENTS = 1 << 14
"""A smaller tensor is rewritten in less time than another launch takes."""
_LEAST_SAVING = 4
"""A slice counts as small if the tensor is at least this many times its size."""
_FEWEST_FUSED_SLICES = 4
"""From this many on, it pays to write them apart even if the tensor has to be computed anyway."""


class _Slice(NamedTuple):
    over: tuple[Index, ...]
    target: Shape
    update: Expr
    mask: Expr


def isolate_updates(graph: Graph) -> Graph:
    """Split slice assignments off the maps that hold them, and store updates before they land."""
    rewriter = Rewriter(graph)

    def overwritten(node: Compute, body: Expr) -> Value | None:
        """An input counts too, for the caller may donate it."""
        return _overwritten(node, body, rewriter, graph.inputs)

    def unaliased(over: tuple[Index, ...], update: Expr, tensor: Value | None) -> Expr:
        if all(load.value is not tensor for load in loads_in(update)):
            return update
        return rewriter.staged(over, update)

    def isolated(node: Compute) -> Compute | None:
        if isinstance(node, Scatter):
            tensor = overwritten(node, node.body)
            update = unaliased(node.over, node.update, tensor)
            # If each index is an axis of the target, no two updates meet.
            if type(node) is Scatter and node.op is None and set(node.over) <= set(node.target):
                parts = node.over, node.target, update, node.mask, None
                return SliceUpdate(node.output, node.body, *parts, origins=node.origins)
            return None if update is node.update else replace(node, update=update)
        if not isinstance(node, Map) or node.body.loops or node.output in rewriter.weights:
            return None
        body, slices = _slices_of(node)
        tensor = overwritten(node, body) if slices else None
        if tensor is None and len(slices) < _FEWEST_FUSED_SLICES:
            return None
        *earlier, last = [x._replace(update=unaliased(x.over, x.update, tensor)) for x in slices]
        for each in earlier:
            step = SliceUpdate(replace(node.output), body, *each, None, origins=node.origins)
            rewriter.nodes.append(step)
            body = expr.load(step.output, node.axes)
        return SliceUpdate(node.output, body, *last, None, origins=node.origins)

    return rewriter.replace_nodes(Compute, isolated)


def _overwritten(
    node: Compute, body: Expr, uses: Uses, inputs: Sequence[Value] = ()
) -> Value | None:
    """Return the temporary that `body` copies whole, if nothing reads it after `node`."""
    if not (isinstance(body, Load) and body.index == node.axes and body.mask is TRUE):
        return None
    value, output = body.value, node.output
    is_temporary = (value in uses.graph.producers or value in inputs) and value not in uses.pinned
    is_alike = (value.dtype, value.shape) == (output.dtype, output.shape)
    return value if is_temporary and is_alike and uses.users[value][-1] is node else None


def _slices_of(node: Map) -> tuple[Expr, list[_Slice]]:
    """Return what the map is outside its small slices, and those in the order of their writes."""
    body, slices = node.body, list[_Slice]()
    size = dims.estimate(node.output.size, _TYPICAL_SIZE) if isinstance(body, Select) else 0
    while size >= _FEWEST_ELEMENTS and isinstance(body, Select) and not body.condition.reads_memory:
        starts, extents = _bounding_box(body.condition, node)
        if dims.estimate(dims.product(extents), _TYPICAL_SIZE) * _LEAST_SAVING > size:
            break
        index = dims.fresh_indices(extents)
        target = tuple(start + i for start, i in zip(starts, index, strict=True))
        moves = {old: new for old, new in zip(node.axes, target, strict=True) if old != 0}
        update, mask = (substitute(x, moves) for x in (body.then, body.condition))
        if 0 in extents or mask is expr.FALSE or has_checks(body.then):
            break
        slices.insert(0, _Slice(dims.indices_in(index), target, update, mask))
        body = body.otherwise
    return body, slices


def _bounding_box(condition: Expr, node: Map) -> tuple[list[Dim], list[Dim]]:
    """Return the start and the extent along each axis, outside which the condition is false."""
    starts: list[Dim] = [0] * len(node.axes)
    stops = list(node.output.shape)
    for slack in map(_undivided, _nonnegatives(condition)):
        match dims.indices_in(variables_of(slack)):
            case (axis,) if dims.stride_along(slack, axis) == 1:
                starts[axis.number] = dims.maximum(starts[axis.number], axis - slack)
            case (axis,) if dims.stride_along(slack, axis) == -1:
                stops[axis.number] = dims.minimum(stops[axis.number], axis + slack + 1)
    return starts, [dims.maximum(b - a, 0) for a, b in zip(starts, stops, strict=True)]


def _nonnegatives(condition: Expr) -> list[Dim]:
    """Return dims that are not negative wherever a condition holds."""
    found: list[Dim] = []
    for part in expr.conjuncts(condition):
        if isinstance(part, Apply) and part.op in (Op.lt, Op.le, Op.eq):
            a, b = map(expr.as_dim, part.operands)
            if a is not None and b is not None:
                found += [b - a, a - b] if part.op is Op.eq else [b - a - (part.op is Op.lt)]
    return found


def _undivided(slack: Dim) -> Dim:
    """A slice with a step bounds a quotient. Return the same bound on what is divided."""
    for atom in dims.atoms_of(slack):
        if isinstance(atom, dims.FloorDiv) and isinstance(step := atom.right, int):
            sign, rest = dims.divide(slack, atom)
            if sign in (1, -1) and dims.indices_in(atom.variables):
                return sign * atom.left + rest * step + (step - 1 if sign == -1 else 0)
    return slack


def update_in_place(graph: Graph) -> Graph:
    """Have each scatter write into the temporary that it starts from, if nothing reads that later.

    A chain of scatters then has one value, which is that of the last.
    """
    return Rewriter(graph).replace_nodes(Segment, _in_place)


def _in_place(segment: Segment) -> Segment | None:
    rewriter = Rewriter(Graph(segment.inputs, segment.nodes, segment.results))
    buffers: dict[Value, Value] = {}
    for node in () if segment.prepares else reversed(segment.nodes):
        value = _overwritten(node, node.body, rewriter) if isinstance(node, Scatter) else None
        if value and all(load.value is not value for load in loads_in(*node.terms[1:])):
            buffers[value] = buffers.get(node.output, node.output)
            rewriter.redirect(value, partial(load_from, buffers[value]))
    if not buffers:
        return None
    nodes: list[Compute] = []
    for node in map(rewriter.redirected, segment.nodes):
        if node.output in buffers:
            node = replace(node, output=buffers[node.output])
            if isinstance(node, Append):  # Later updates would not know its spare capacity.
                nodes.append(Map(node.output, node.body, origins=node.origins))
                node = replace(node, body=expr.load(node.output, node.axes))
        nodes.append(node)
    return replace(segment, nodes=tuple(nodes))
