"""Decoders of If, Loop and Scan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from planish.errors import ModelError
from planish.frontends.onnx.importer import Subgraph
from planish.frontends.onnx.registry import Context, operator
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.forms import Boxed
from planish.ops.builder import Tensor
from planish.ops.checks import only_size
from planish.ops.core import containers, control, creation, views


@operator("If")
def if_(flag: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    return control.choose(flag.graph, control.condition_of(flag), then_branch, else_branch)


@operator("Loop", boxes=True)
def loop(
    trips: Tensor | None = None,
    start: Tensor | None = None,
    *initial: Tensor,
    body: Subgraph,
    node: Context,
) -> list[Tensor]:
    """As in ONNX Runtime, the body's condition counts even if the node is given none.

    ONNX says to ignore it then, but that is how ONNX Script spells a `for` with a `break`.
    """
    graph = node.graph
    if len(body.definition.inputs) < 2 or len(body.definition.outputs) <= len(initial):
        raise ModelError("its body must take a count and a condition, and return the condition")
    limit = control.ENDLESS if trips is None else only_size(trips)
    if start is not None:
        limit *= control.as_size(start)
    body, axes = _with_lists_for_appending(body, initial)
    lists = {
        place: containers.sequence(graph, initial[place].dtype, [initial[place]]) for place in axes
    }
    index_shape, flag_shape = ((1,) * len(port.shape or ()) for port in body.definition.inputs[:2])

    def step(index: Dim, *carried: Tensor) -> control.LoopStep:
        number = creation.full(graph, index_shape, DType.int64, index)
        go_on, *rest = body(number, creation.full(graph, flag_shape, DType.bool, True), *carried)
        return control.LoopStep(rest[: len(carried)], rest[len(carried) :], go_on)

    first = [lists.get(place, x) for place, x in enumerate(initial)]
    carried, stacked = control.loop(graph, limit, first, step)
    for place, axis in axes.items():
        carried[place] = containers.join(carried[place], axis, new_axis=False)
    return carried + stacked


def _with_lists_for_appending(
    body: Subgraph, initial: Sequence[Tensor]
) -> tuple[Subgraph, dict[int, int]]:
    """Carry as a sequence each tensor that is only appended to, so that no iteration copies it.

    Returns the new body, and for each such tensor its place and the axis that it grows along.
    """
    graph, axes = body.definition, {}
    outputs = [port.name for port in graph.outputs]
    uses = Counter([*outputs, *(name for node in graph.nodes for name in node.uses)])
    places = {
        (before.name, after): place
        for place, (before, after) in enumerate(zip(graph.inputs[2:], outputs[1:], strict=False))
        if uses[before.name] == uses[after] == 1 and not isinstance(initial[place].value, Boxed)
    }
    nodes = list(graph.nodes)
    for position, node in enumerate(nodes):
        if (node.domain, node.operator, len(node.inputs)) == ("", "Concat", 2):
            place, axis = places.get((node.inputs[0], node.outputs[0])), node.attributes.get("axis")
            if place is not None and isinstance(axis, int):
                nodes[position] = replace(node, operator="SequenceInsert", attributes={})
                axes[place] = axis
    return replace(body, definition=replace(graph, nodes=nodes)), axes


@operator("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    initial, scanned = _states_and_scanned(inputs, num_scan_inputs)
    layouts = _layouts(scanned, scan_input_axes, scan_input_directions)
    scanned = [_directed(views.move_axis(x, axis, 0), backwards) for x, axis, backwards in layouts]
    carried, stacked = control.scan(initial, scanned, body)
    layouts = _layouts(stacked, scan_output_axes, scan_output_directions)
    return carried + [
        views.move_axis(_directed(x, backwards), 0, axis) for x, axis, backwards in layouts
    ]


@operator("Scan", since=8)
def scan_batches(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Tensor]:
    """Every input starts with a batch axis. Outputs are padded with zeros past each length."""

    def one(*items: Tensor) -> list[Tensor]:
        initial, scanned = _states_and_scanned(items[: len(inputs)], num_scan_inputs)
        whole = scanned[0].shape[0]
        count = whole if lengths is None else only_size(items[-1])
        cut = partial(views.sliced, ranges={0: (0, count, 1)})
        scanned = [_directed(cut(x), back) for x, _, back in _layouts(scanned, (), directions)]
        carried, stacked = control.scan(initial, scanned, body, count)
        return carried + [
            x.graph.map((whole, *x.shape[1:]), x.dtype, lambda *i: x.padded(i)) for x in stacked
        ]

    return control.scan([], [*inputs] if lengths is None else [*inputs, lengths], one)[1]


def _states_and_scanned(inputs: Sequence[Tensor], count: int) -> tuple[list[Tensor], list[Tensor]]:
    if not 1 <= count <= len(inputs):
        raise ModelError(f"num_scan_inputs is {count}, but there are {len(inputs)} inputs")
    return [*inputs[:-count]], [*inputs[-count:]]


def _layouts(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Tensor, int, int]]:
    if not {len(axes), len(directions)} <= {0, len(tensors)} or not {*directions} <= {0, 1}:
        raise ModelError(f"axes {axes} and directions {directions} for {len(tensors)} tensors")
    zeros = [0] * len(tensors)
    return list(zip(tensors, axes or zeros, directions or zeros, strict=True))


def _directed(x: Tensor, backwards: int) -> Tensor:
    return views.flip(x, 0) if backwards else x
