"""The fast path for a graph with no branch and no loop."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from planish.ir import dims
from planish.ir.control import HostCall
from planish.ir.expr import Value
from planish.ir.forms import is_on_host
from planish.ir.graph import Graph, Node, ReadSizes, Requirement
from planish.ir.interpreter import call_host
from planish.ir.requirements import check_requirements
from planish.runtime.cancellation import check_cancelled
from planish.runtime.device import Device, DirectRunner, Sizes

Run = Callable[[Sequence[Any]], list[Any]]
Picker = Callable[[Sequence[Any]], Sequence[Any]]
Found = tuple[int, ...] | bytes
"""Sizes that a run has found, or the int64s that hold them."""

_REMEMBERED_SIZES = 256


@dataclass(frozen=True, eq=False, slots=True)
class _Stretch:
    """The nodes up to `stop`, for some sizes. After them, `read` gives the sizes `bound`."""

    sizes: Sizes
    steps: Sequence[tuple[Run, Picker]]
    stop: int
    bound: Sequence[dims.Dim]
    read: Callable[[list[Any]], Found] | None


class StraightLine:
    """A run keeps one list: the weights that host calls take, the inputs, and then each node's
    results. Where every node finds its arguments there is settled once.

    A node that binds sizes ends a stretch. The next is laid out once for each set of sizes.
    """

    def __init__(
        self,
        graph: Graph,
        runners: Mapping[Node, object],
        weights: Mapping[Value, Any],
        device: Device,
        undecided: Sequence[Requirement],
    ) -> None:
        self._nodes, self._runners, self._device = graph.nodes, runners, device
        self._undecided = undecided
        arguments = [
            [value for value in node.inputs if value not in weights or node not in runners]
            for node in graph.nodes
        ]
        fixed = {x: weights[x] for each in arguments for x in each if x in weights}
        self._fixed = [*fixed.values()]
        order = [*fixed, *graph.inputs, *(x for node in graph.nodes for x in node.outputs)]
        places = {x: place for place, x in enumerate(order)}
        self._arguments = [picker([places[x] for x in each]) for each in arguments]
        self._outputs = picker([places[x] for x in graph.outputs])
        self._later: dict[object, _Stretch] = {}

    @staticmethod
    def suits(graph: Graph, runners: Mapping[Node, object], device: Device) -> bool:
        return all(
            device.name == "cpu" or not node.binds_sizes
            if isinstance(node, HostCall | ReadSizes)
            else isinstance(runners.get(node), DirectRunner)
            for node in graph.nodes
        )

    def for_sizes(self, sizes: Sizes) -> Run:
        first, fixed, outputs = self._stretch(0, sizes), self._fixed, self._outputs

        def run(inputs: Sequence[Any]) -> list[Any]:
            known, stretch = [*fixed, *inputs], first
            while True:
                for function, arguments in stretch.steps:
                    known += function(arguments(known))
                if stretch.read is None:
                    return [*outputs(known)]
                check_cancelled()
                found = stretch.read(known)
                stretch = self._later.get((stretch, found)) or self._following(stretch, found)

        return run

    def _stretch(self, start: int, sizes: Sizes) -> _Stretch:
        steps: list[tuple[Run, Picker]] = []
        for place, node in enumerate(self._nodes[start:], start):
            arguments = self._arguments[place]
            if isinstance(node, ReadSizes):
                read = partial(_bytes_of, arguments)
                return _Stretch(sizes, steps, place + 1, node.symbols, read)
            steps.append((self._function(node, sizes), arguments))
            if node.binds_sizes:
                shapes = [size for value in node.outputs for size in value.shape]
                return _Stretch(sizes, steps, place + 1, shapes, partial(_shapes, node.outputs))
        return _Stretch(sizes, steps, len(self._nodes), (), None)

    def _following(self, stretch: _Stretch, found: Found) -> _Stretch:
        numbers = array("q", found) if isinstance(found, bytes) else found
        pairs = zip(stretch.bound, numbers, strict=True)
        sizes = {**stretch.sizes, **{x: n for x, n in pairs if isinstance(x, dims.Symbol)}}
        check_requirements(self._undecided, sizes)
        if len(self._later) >= _REMEMBERED_SIZES:
            self._later = {}
        following = self._later[stretch, found] = self._stretch(stretch.stop, sizes)
        return following

    def _function(self, node: Node, sizes: Sizes) -> Run:
        if not isinstance(node, HostCall):
            runner = self._runners[node]
            assert isinstance(runner, DirectRunner)
            return runner.for_sizes(sizes)
        call = partial(call_host if self._device.name == "cpu" else self._call, node)
        if node.arguments == node.inputs:
            return call
        counts = [dims.evaluate(x, sizes) for x in node.arguments if not isinstance(x, Value)]
        order = [*node.inputs, *(x for x in node.arguments if not isinstance(x, Value))]
        arranged = picker([*map(order.index, node.arguments)])
        return lambda given: call(arranged([*given, *counts]))

    def _call(self, node: HostCall, arguments: Sequence[Any]) -> list[Any]:
        download = self._device.download
        return call_host(
            node, [x if type(x) is int or is_on_host(x) else download(x) for x in arguments]
        )


def picker(places: Sequence[int]) -> Picker:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _bytes_of(source: Picker, known: list[Any]) -> Found:
    content: bytes = source(known)[0].tobytes()
    return content


def _shapes(latest: Sequence[Value], known: list[Any]) -> Found:
    found: tuple[int, ...] = ()
    for place, value in enumerate(latest, -len(latest)):
        if value.shape:
            found += known[place].shape
    return found
