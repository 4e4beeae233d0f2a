"""One compiled graph of a model, with its weights on the device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from planish import progress
from planish.executable.guards import Guards
from planish.ir import dims
from planish.ir.control import Loop
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Value
from planish.ir.forms import Boxed
from planish.ir.graph import Compute, Graph, Node, Requirement, Segment
from planish.ir.interpreter import Interpreter
from planish.runtime.device import Code, Device, LoopingRunner, Runner
from planish.runtime.donation import ReusingRunner
from planish.runtime.weights import pieces_of, prepare

_FEWEST_NATIVE_TRIPS = 4
"""Fewer are quicker to step through than to lay out."""


class Variant:
    """`graph` has been through every pass, and what prepares its weights has run."""

    def __init__(
        self,
        graph: Graph,
        guards: Guards,
        device: Device,
        code: Mapping[Segment, Code],
        weights: dict[Value, Any],
    ) -> None:
        self.graph, self.guards, self.device = graph, guards, device
        self.code, self.weights = code, weights
        self.runners: dict[Node, Runner] = {
            segment: each.bind(weights) for segment, each in code.items() if not segment.prepares
        }
        self._names = [value.name for value in graph.inputs]
        self._boxes = [value for value in graph.inputs if isinstance(value, Boxed)]
        self._plain = [value for value in graph.inputs if not isinstance(value, Boxed)]
        made = {v for node in self.graph.nodes if isinstance(node, Segment) for v in node.outputs}
        # Any other output may be an input, a weight or another output, and belongs to the caller.
        self.shared_outputs = [
            place
            for place, value in enumerate(graph.outputs)
            if value not in made or value in graph.outputs[:place]
        ]

    @cached_property
    def _reusing(self) -> dict[Node, ReusingRunner]:
        """A nested segment may run many times, so it gets nothing to keep."""
        runners: dict[Node, object] = {node: self.runners.get(node) for node in self.graph.nodes}
        return {node: x for node, x in runners.items() if isinstance(x, ReusingRunner)}

    @cached_property
    def reusable(self) -> dict[str, Value]:
        """The inputs that one segment alone reads, and can make a result in the place of."""
        graph = self.graph
        users = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
        taken = {value for runner in self._reusing.values() for value in runner.reusable}
        return {value.name: value for value in graph.inputs if value in taken and users[value] == 1}

    @staticmethod
    def compile(
        graph: Graph, guards: Guards, device: Device, others: Iterable[Variant] = ()
    ) -> Variant:
        """It shares with `others` the weights that they have in common."""
        pieces = [
            piece for each in segments_of(graph) if each.prepares for piece in pieces_of(each)
        ]
        graph = replace(graph, nodes=tuple(n for n in graph.nodes if not _prepares(n)))
        segments = [*pieces, *segments_of(graph)]
        progress.report("generating kernels")
        code = dict(zip(segments, device.compile(segments), strict=True))
        progress.report("preparing weights")
        known = {
            id(x): x
            for other in others
            for value, x in other.weights.items()
            if value.dtype is not DType.string
        }
        preparing = {piece: code[piece] for piece in pieces}
        weights = prepare(graph.constants, _used(graph), preparing, device, known.values())
        return Variant(graph, guards, device, code, weights)

    def without_weights(self, names: Set[str]) -> Callable[[Mapping[str, Array]], Variant]:
        """Return what makes a variant with this code from new values of these weights."""
        kept = {v: None if v.name in names else x for v, x in self.graph.constants.items()}
        bare = replace(self.graph, constants={})
        guards, device, code = self.guards, self.device, self.code

        def fill(arrays: Mapping[str, Array]) -> Variant:
            constants = {v: arrays[v.name] if x is None else x for v, x in kept.items()}
            preparing = {segment: each for segment, each in code.items() if segment.prepares}
            weights = prepare(constants, _used(bare), preparing, device, ())
            return Variant(replace(bare, constants=constants), guards, device, code, weights)

        return fill

    def sizes_for(self, tensors: Mapping[str, Any]) -> dict[Symbol, int] | None:
        """Return the sizes that these inputs bind, or None if they need another variant."""
        if self._names != list(tensors):
            return None
        if not all(box.form.admits(tensors[box.name]) for box in self._boxes):
            return None
        sizes: dict[Symbol, int] = {}
        # A decoder has dozens of inputs, but only two or three shapes among them.
        for form, shape in {(x.shape, tensors[x.name].shape) for x in self._plain}:
            if len(form) != len(shape):
                return None
            for dim, size in zip(form, shape, strict=True):
                if size != (sizes.setdefault(dim, size) if isinstance(dim, Symbol) else dim):
                    return None
        holds = self.guards.hold_for_sizes(sizes) and self.guards.hold_for_values(tensors)
        return sizes if holds else None

    def run(
        self,
        inputs: Sequence[Any],
        sizes: Mapping[Symbol, int],
        undecided: Sequence[Requirement],
        donated: Set[str] = frozenset(),
    ) -> list[Any]:
        """`donated` names inputs that are `reusable`."""
        tensors = _Tensors(zip(self.graph.inputs, inputs, strict=True))
        tensors.weights = self.weights
        results = _Run(
            self, tensors, dict(sizes), {self.reusable[name] for name in donated}
        ).resume(self.graph, undecided)
        for place in self.shared_outputs:
            results[place] = self._copy(results[place])
        return results

    def _copy(self, content: Any) -> Any:
        if isinstance(content, list):
            return [self._copy(item) for item in content]
        if isinstance(content, np.ndarray | dict):
            return content.copy()
        return None if content is None else self.device.copy(content)


class _Tensors(dict[Value, Any]):
    """Those of one run. It finds weights too, without a copy of their hundreds of entries."""

    weights: Mapping[Value, Any]

    def __missing__(self, value: Value) -> Any:
        return self.weights[value]


class _Run(Interpreter):
    def __init__(
        self,
        variant: Variant,
        tensors: dict[Value, Any],
        sizes: dict[Symbol, int],
        donated: Set[Value],
    ) -> None:
        super().__init__(tensors, sizes)
        self.variant, self.donated = variant, donated

    def compute(self, node: Compute | Segment) -> None:
        if self.donated and node in self.variant._reusing:
            results = self.variant._reusing[node].reusing(self.tensors, self.sizes, self.donated)
        else:
            results = self.variant.runners[node](self.tensors, self.sizes)
        self.tensors.update(zip(node.outputs, results, strict=True))

    def loop(self, node: Loop) -> list[Any]:
        results, body = None, node.body.nodes
        if len(body) == 1 and dims.evaluate(node.limit, self.sizes) >= _FEWEST_NATIVE_TRIPS:
            runner = self.variant.runners.get(body[0])
            if isinstance(runner, LoopingRunner):
                results = runner.looped(node, self.tensors, self.sizes)
        return super().loop(node) if results is None else results

    def download(self, tensor: Any) -> Array:
        return self.variant.device.download(tensor)


def segments_of(graph: Graph) -> Iterator[Segment]:
    """Yield every segment, those of nested graphs too."""
    for node in graph.nodes:
        if isinstance(node, Segment):
            yield node
        for inner in node.graphs:
            yield from segments_of(inner)


def _used(graph: Graph) -> set[Value]:
    return {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}


def _prepares(node: Node) -> bool:
    return isinstance(node, Segment) and node.prepares
