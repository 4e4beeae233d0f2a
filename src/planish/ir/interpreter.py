"""Runs a graph's control flow. The evaluator and the runtime each add how to run a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planish.errors import ExecutionError
from planish.ir import dims, host
from planish.ir.control import HostCall, If, Loop
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.ir.forms import Boxed, is_on_host
from planish.ir.graph import Compute, Graph, Node, ReadSizes, Requirement, Segment
from planish.ir.requirements import check_requirements, holds


def sizes_of(values: Sequence[Value], tensors: Sequence[Any]) -> Mapping[Symbol, int]:
    """Return the symbols that these tensors bind."""
    return {
        dim: size
        for value, tensor in zip(values, tensors, strict=True)
        if value.shape
        for dim, size in zip(value.shape, tensor.shape, strict=True)
        if isinstance(dim, Symbol)
    }


class Interpreter:
    """The state of one run: every tensor and size so far."""

    def __init__(self, tensors: dict[Value, Any], sizes: dict[Symbol, int]) -> None:
        self.tensors = tensors
        self.sizes = sizes

    def compute(self, node: Compute | Segment) -> None:
        raise NotImplementedError

    def download(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def on_host(self, content: Any) -> Any:
        return content if is_on_host(content) else self.download(content)

    def bind(self, values: Sequence[Value], tensors: Sequence[Any]) -> None:
        self.tensors.update(zip(values, tensors, strict=True))
        self.sizes.update(sizes_of(values, tensors))

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        self.bind(graph.inputs, inputs)
        return self.resume(graph, check_requirements(graph.requirements, self.sizes))

    def resume(self, graph: Graph, undecided: Sequence[Requirement]) -> list[Any]:
        """Run a graph whose inputs are bound, checking each requirement once its sizes are."""
        for node in graph.nodes:
            self.execute(node)
            if undecided:
                undecided = check_requirements(undecided, self.sizes)
        return [self.tensors[value] for value in graph.outputs]

    def execute(self, node: Node) -> None:
        match node:
            case Compute() | Segment():
                self.compute(node)
            case ReadSizes():
                sizes = self.on_host(self.tensors[node.source]).ravel().tolist()
                self.sizes.update(zip(node.symbols, sizes, strict=True))
            case If():
                branch = node.then if holds(node.condition, self.sizes) else node.otherwise
                self.bind(node.results, self._run_nested(branch, (), {}))
            case Loop():
                self.bind(node.results, self.loop(node))
            case HostCall():
                self.bind(node.results, self._call(node))
            case _:
                raise NotImplementedError(type(node).__name__)

    def _run_nested(
        self, graph: Graph, inputs: Sequence[Any], sizes: dict[Symbol, int]
    ) -> list[Any]:
        """The sizes that it binds are forgotten, or its next run would be checked against them."""
        outer, self.sizes = self.sizes, self.sizes | sizes
        results = self.run(graph, inputs)
        self.sizes = outer
        return results

    def loop(self, node: Loop) -> list[Any]:
        carried = [self.tensors[value] for value in node.initial]
        stacks: dict[Value, list[Array]] = {value: [] for value in node.results[len(carried) :]}
        for index in range(dims.evaluate(node.limit, self.sizes)):
            results = self._run_nested(node.body, carried, {node.index: index})
            carried = results[: len(carried)]
            for items, item in zip(stacks.values(), results[len(carried) :], strict=False):
                items.append(self.on_host(item))
            if node.stops and not self.on_host(results[-1]).item():
                break
        return carried + [self._stack(node, value, items) for value, items in stacks.items()]

    def _stack(self, node: Loop, value: Value, items: Sequence[Array]) -> Array:
        if not items:
            sizes = defaultdict(int, self.sizes)
            return np.empty([dims.evaluate(n, sizes) for n in value.shape], value.dtype.numpy)
        if len(shapes := {item.shape for item in items}) > 1:
            raise ExecutionError(f"{_place(node)}cannot stack items of shapes {sorted(shapes)}")
        return np.stack(items)

    def _call(self, node: HostCall) -> list[Any]:
        arguments = [
            self.on_host(self.tensors[x]) if isinstance(x, Value) else dims.evaluate(x, self.sizes)
            for x in node.arguments
        ]
        return call_host(node, arguments)


def call_host(node: HostCall, arguments: Sequence[Any]) -> list[Any]:
    try:
        results = host.FUNCTIONS[node.function](*arguments, **node.attributes)
    except (ValueError, LookupError, OverflowError) as error:
        raise ExecutionError(f"{_place(node)}{error}") from None
    if type(results) is not tuple:
        return [results if type(node.results[0]) is Boxed else np.asarray(results, order="C")]
    pairs = zip(node.results, results, strict=True)
    return [x if isinstance(value, Boxed) else np.asarray(x, order="C") for value, x in pairs]


def _place(node: Node) -> str:
    return "".join(f"node {origin!r}: " for origin in node.origins)
