"""The fast path for a graph of segments and host calls whose sizes all follow from its inputs'."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from planish.ir import dims
from planish.ir.control import HostCall
from planish.ir.expr import Value
from planish.ir.forms import is_on_host
from planish.ir.graph import Graph, Node
from planish.ir.interpreter import call_host
from planish.runtime.device import Device, DirectRunner, Sizes

Run = Callable[[Sequence[Any]], list[Any]]


class StraightLine:
    """A run keeps one list: the weights and sizes that host calls take, the inputs, and then each
    node's results. Where every node finds its arguments there is settled once."""

    def __init__(
        self,
        graph: Graph,
        runners: Mapping[Node, object],
        weights: Mapping[Value, Any],
        device: Device,
    ) -> None:
        self._graph, self._runners, self._weights, self._device = graph, runners, weights, device
        arguments = [
            node.arguments
            if isinstance(node, HostCall)
            else [value for value in node.inputs if value not in weights]
            for node in graph.nodes
        ]
        used = dict.fromkeys(x for each in (*arguments, graph.outputs) for x in each)
        self._fixed = [x for x in used if not isinstance(x, Value) or x in weights]
        order = [*self._fixed, *graph.inputs, *(x for node in graph.nodes for x in node.outputs)]
        places = {x: place for place, x in enumerate(order)}
        self._arguments = [[places[x] for x in each] for each in arguments]
        self._outputs = [places[x] for x in graph.outputs]

    @staticmethod
    def suits(graph: Graph, runners: Mapping[Node, object]) -> bool:
        return all(
            not node.binds_sizes
            if isinstance(node, HostCall)
            else isinstance(runners.get(node), DirectRunner)
            for node in graph.nodes
        )

    def for_sizes(self, sizes: Sizes) -> Run:
        fixed = [
            self._weights[x] if isinstance(x, Value) else dims.evaluate(x, sizes)
            for x in self._fixed
        ]
        functions = [self._function(node, sizes) for node in self._graph.nodes]
        steps, outputs = [*zip(functions, self._arguments, strict=True)], self._outputs

        def run(inputs: Sequence[Any]) -> list[Any]:
            known = [*fixed, *inputs]
            at = known.__getitem__
            for function, arguments in steps:
                known += function([*map(at, arguments)])
            return [*map(at, outputs)]

        return run

    def _function(self, node: Node, sizes: Sizes) -> Run:
        if isinstance(node, HostCall):
            return (
                partial(call_host, node)
                if self._device.name == "cpu"
                else partial(self._call, node)
            )
        runner = self._runners[node]
        assert isinstance(runner, DirectRunner)
        return runner.for_sizes(sizes)

    def _call(self, node: HostCall, arguments: Sequence[Any]) -> list[Any]:
        download = self._device.download
        return call_host(
            node, [x if type(x) is int or is_on_host(x) else download(x) for x in arguments]
        )
