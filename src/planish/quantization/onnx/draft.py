"""An editable ONNX model, whose weights are held apart from the graph so that copies are cheap."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from planish.ir.dtypes import Array

_WITH_AXES_AS_INPUT = 18
"""The opset from which ReduceMin and ReduceMax take their axes as an input."""


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs_in(inner)


def nodes_in(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for each in graphs_in(graph) for node in each.node)


def uses_of(node: NodeProto) -> list[str]:
    return [*filter(None, node.input), *(x for inner in subgraphs(node) for x in uses_in(inner))]


def uses_in(graph: GraphProto) -> list[str]:
    return [*(x for node in graph.node for x in uses_of(node)), *(x.name for x in graph.output)]


def operator_of(node: NodeProto) -> str:
    """Another domain's operator may have a standard one's name."""
    return f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)


def attribute_of(node: NodeProto, name: str, default: Any) -> Any:
    found = (onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


def opset_of(model: ModelProto) -> int:
    versions = (each.version for each in model.opset_import if not each.domain)
    return int(next(versions, onnx.defs.onnx_opset_version()))


def refill(field: Any, items: Iterable[Any]) -> None:
    kept = list(items)
    del field[:]
    field.extend(kept)


@dataclass
class Draft:
    """No name is defined twice in it, even in graphs that cannot see each other."""

    model: ModelProto
    weights: dict[str, Array] = field(default_factory=dict)
    """The constants of all its graphs."""
    names: set[str] = field(default_factory=set)
    _by_contents: dict[object, str] = field(default_factory=dict)

    @property
    def opset(self) -> int:
        return opset_of(self.model)

    def fresh(self, hint: str) -> str:
        name, count = hint, 1
        while name in self.names:
            name, count = f"{hint}.{count}", count + 1
        self.names.add(name)
        return name

    def constant(self, array: Array, hint: str, scope: Hashable = 0) -> str:
        """Equal arrays get one name in each scope."""
        array = np.asarray(array, order="C")
        key = scope, _contents(array)
        if key not in self._by_contents:
            self._by_contents[key] = self.fresh(hint)
            self.weights[self._by_contents[key]] = array
        return self._by_contents[key]

    def sole_users(self) -> dict[str, NodeProto]:
        """For each tensor that is used just once, and in its own graph, the node that uses it."""
        counts = Counter(uses_in(self.model.graph))
        users: dict[str, NodeProto] = {}
        for graph in graphs_in(self.model.graph):
            own = {name for node in graph.node for name in node.output if counts[name] == 1}
            users |= {name: node for node in graph.node for name in node.input if name in own}
        return users

    def edited(self, edit: Callable[[GraphProto], Iterable[NodeProto]]) -> Draft:
        """Return a copy in which each graph, inner ones first, has the nodes that `edit` gives."""
        model = ModelProto()
        model.CopyFrom(self.model)
        _edit(model.graph, edit)
        return Draft(model, self.weights, self.names, self._by_contents)

    def pruned(self) -> Draft:
        return self.edited(_needed)

    def finished(self, store: Callable[[str, Array], TensorProto]) -> ModelProto:
        """Return the model, with just the nodes and weights that it needs."""
        model = self.pruned().model
        used = dict.fromkeys(uses_in(model.graph))
        inputs = model.graph.input
        refill(inputs, (x for x in inputs if x.name in used or x.name not in self.weights))
        weights = [name for name in used if name in self.weights]
        self._place(model.graph, weights, store)
        return model

    def _place(
        self, graph: GraphProto, weights: Sequence[str], store: Callable[[str, Array], TensorProto]
    ) -> None:
        """A weight goes in the innermost graph that has all its uses."""
        uses = Counter([*uses_in(graph), *(x.name for x in graph.input)])
        for inner in (inner for node in graph.node for inner in subgraphs(node)):
            inside = Counter(uses_in(inner))
            self._place(inner, [name for name in weights if inside[name] == uses[name]], store)
            weights = [name for name in weights if inside[name] != uses[name]]
        graph.initializer.extend(store(name, self.weights[name]) for name in weights)
        made = {name for node in graph.node for name in node.output}
        refill(graph.value_info, (info for info in graph.value_info if info.name in made))


def _contents(array: Array) -> object:
    return array.dtype, array.shape, xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)


def _edit(graph: GraphProto, edit: Callable[[GraphProto], Iterable[NodeProto]]) -> None:
    for node in graph.node:
        for inner in subgraphs(node):
            _edit(inner, edit)
    refill(graph.node, edit(graph))


def _needed(graph: GraphProto) -> Iterable[NodeProto]:
    wanted, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            wanted.update(uses_of(node))
            kept.append(node)
    return kept[::-1]


class Nodes(list[NodeProto]):
    """New nodes for a draft. Each method returns the name of what it makes."""

    def __init__(self, draft: Draft, prefix: str) -> None:
        self._draft, self._prefix = draft, prefix

    def add(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        return self.add_with_outputs(1, operator, *inputs, **attributes)[0]

    def add_with_outputs(
        self, count: int, operator: str, *inputs: str | Array, **attributes: Any
    ) -> list[str]:
        outputs = [self._draft.fresh(f"{self._prefix}/{operator}") for _ in range(count)]
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.append(onnx.helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def reduce_rows(self, operator: str, x: str) -> str:
        """Reduce along the last axis, and keep it."""
        if self._draft.opset < _WITH_AXES_AS_INPUT:
            return self.add(operator, x, axes=[-1])
        return self.add(operator, x, np.array([-1]))

    def repeat(self, node: NodeProto, *inputs: str | Array) -> str:
        """Add a node like this one, but for its first inputs."""
        output = self.add(node.op_type, *inputs, *node.input[len(inputs) :], name=node.name)
        self[-1].attribute.extend(node.attribute)
        return output

    def ending_in(self, output: str) -> Nodes:
        self[-1].output[0] = output
        return self

    def constant(self, array: Array, scope: Hashable = 0) -> str:
        return self._draft.constant(array, f"{self._prefix}/{array.dtype.name}", scope)
