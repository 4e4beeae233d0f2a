"""A variant: one Executable of a model, loaded on a device with its weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from functools import cached_property
from operator import attrgetter
from typing import Any, cast

import numpy as np

from planish.executable.executable import Executable
from planish.ir import dims, host
from planish.ir.control import HostCall, Loop
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.ir.forms import Boxed
from planish.ir.graph import Compute, Node, Segment
from planish.ir.interpreter import Interpreter
from planish.ir.terms import variables_of
from planish.runtime.binding import Shapes
from planish.runtime.cancellation import check_cancelled
from planish.runtime.device import Device, DirectRunner, InPlaceRunner, LoopingRunner, Runner, Sizes
from planish.runtime.state import Placement
from planish.runtime.straight import Run, StraightLine

_FEWEST_NATIVE_TRIPS = 4
"""Fewer are quicker to step through than to lay out."""
_REMEMBERED_SHAPES = 256

_shape_of = attrgetter("shape")


Binding = tuple[Sizes, Run | None]
"""A variant's symbols, bound to the shapes of a call; and a function from the inputs to the
outputs, if the host has no decision to make between them."""


class Variant:
    def __init__(self, executable: Executable, device: Device, weights: dict[Value, Any]) -> None:
        self.executable, self.device, self.weights = executable, device, weights
        self.graph = graph = executable.graph
        self.guards, self.code = executable.guards, executable.code
        self.checks_values = bool(self.guards.fed)
        self.runners: dict[Node, Runner] = {
            segment: device.load(segment, code, weights)
            for segment, code in self.code.items()
            if not segment.prepares
        }
        self._bind = device.binder(executable)
        self._bindings: dict[Shapes, Binding] = {}
        self._names = [value.name for value in graph.inputs]
        self._boxes = [value for value in graph.inputs if isinstance(value, Boxed)]
        self._plain = [value.name for value in graph.inputs if not isinstance(value, Boxed)]
        known = variables_of(*(dim for shape in executable.input_shapes for dim in shape))
        self._undecided = [x for x in graph.requirements if not x.condition.variables <= known]
        """The requirements on sizes that only a run can tell."""
        made = {v for node in graph.nodes if _makes_new(node) for v in node.outputs}
        self._aliased = [
            place
            for place, value in enumerate(graph.outputs)
            if value not in made or value in graph.outputs[:place]
        ]
        """The outputs that may be an input, a weight or another output, and so are copied."""

    def bind(self, tensors: Mapping[str, Any]) -> Binding | None:
        """Return None if these inputs need another variant."""
        if self._names != [*tensors]:
            return None
        if self.guards.fed and not self.guards.hold_for_values(tensors):
            return None
        plain = self._unboxed(tensors) if self._boxes else tensors.values()
        if plain is None:
            return None
        shapes = (*map(_shape_of, plain),)
        binding = self._bindings.get(shapes)
        if binding is None and (sizes := self._bind(shapes)) is not None:
            if len(self._bindings) >= _REMEMBERED_SHAPES:
                self._bindings = {}
            binding = self._bindings[shapes] = sizes, self._direct(sizes)
        return binding

    def _unboxed(self, tensors: Mapping[str, Any]) -> list[Any] | None:
        """Return the plain tensors, if the sequences, optionals and maps have the right forms."""
        are_admitted = all(box.form.admits(tensors[box.name]) for box in self._boxes)
        return [tensors[name] for name in self._plain] if are_admitted else None

    def _direct(self, sizes: Sizes) -> Run | None:
        if self._only_segment is None:
            return self._straight_line.for_sizes(sizes) if self._straight_line else None
        runner, inputs, outputs = self._only_segment
        run = runner.for_sizes(sizes)
        if inputs is None and outputs is None:
            return run
        return lambda given: _picked(run(_picked(given, inputs)), outputs)

    @cached_property
    def _straight_line(self) -> StraightLine | None:
        if self._aliased or not StraightLine.suits(self.graph, self.runners, self.device):
            return None
        return StraightLine(self.graph, self.runners, self.weights, self.device, self._undecided)

    @cached_property
    def _only_segment(self) -> tuple[DirectRunner, list[int] | None, list[int] | None] | None:
        """Most graphs are one segment. Return it, and the order of its inputs and results."""
        graph = self.graph
        segment = graph.nodes[0] if len(graph.nodes) == 1 and not self._aliased else None
        runner = self.runners.get(segment) if segment else None
        if segment is None or not isinstance(runner, DirectRunner) or self._undecided:
            return None
        fed = [value for value in segment.inputs if value not in self.weights]
        return runner, _order(graph.inputs, fed), _order(segment.outputs, graph.outputs)

    def run(
        self, inputs: Sequence[Any], sizes: Sizes, donated: Set[str] = frozenset()
    ) -> list[Any]:
        """Step through the graph. `donated` names inputs that are `donatable`."""
        tensors = _Tensors(zip(self.graph.inputs, inputs, strict=True))
        tensors.weights = self.weights
        given_up = {self.donatable[name] for name in donated} if donated else frozenset()
        results = _Run(self, tensors, {**sizes}, given_up).resume(self.graph, self._undecided)
        for place in self._aliased:
            results[place] = self._copy(results[place])
        return results

    def updating(self, state: Mapping[str, Any], sizes: Sizes) -> Run | None:
        """Return a function from the other inputs to the outputs, which updates these in place.

        Return None if they would have to move, or the host has work to do.
        """
        if self._only_segment is None or not state.keys() <= self.donatable.keys():
            return None
        (runner, _, outputs), segment = self._only_segment, cast(Segment, self.graph.nodes[0])
        held = {self.donatable[name]: x for name, x in state.items()}
        if any(x.capacities or not held.keys() >= dict(x.pairs).keys() for x in segment.states):
            return None
        placed = Placement(segment.states, held, sizes, held.keys(), self.device.memory)
        if not placed.views or any(placed.buffers[value] is not x for value, x in held.items()):
            return None
        others = [value for value in self.graph.inputs if value not in held]
        in_place = cast(InPlaceRunner, runner).in_place(placed.sizes, placed.buffers)

        def run(inputs: Sequence[Any]) -> list[Any]:
            return [*_picked(in_place(dict(zip(others, inputs, strict=True))), outputs)]

        return run

    @cached_property
    def donatable(self) -> dict[str, Value]:
        """The inputs that a result can take the place of."""
        states = (x for segment in self.code for x in segment.states)
        return {old.name: old for state in states for old, _ in state.pairs}

    def _copy(self, content: Any) -> Any:
        if isinstance(content, list):
            return [self._copy(item) for item in content]
        if isinstance(content, np.ndarray | dict):
            return content.copy()
        return None if content is None else self.device.copy(content)


def _makes_new(node: Node) -> bool:
    return isinstance(node, Segment) or (isinstance(node, HostCall) and node.function in host.FRESH)


def _order(given: Sequence[Value], wanted: Sequence[Value]) -> list[int] | None:
    """Return where each wanted value is, or None if they are as given."""
    return None if [*given] == [*wanted] else [*map(given.index, wanted)]


def _picked(items: Any, order: list[int] | None) -> Any:
    return items if order is None else [items[place] for place in order]


class _Tensors(dict[Value, Any]):
    """The tensors of one run. It finds weights too, without a copy of their hundreds of entries."""

    __slots__ = ("weights",)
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
        self.variant, self.tensors, self.sizes, self.donated = variant, tensors, sizes, donated

    def execute(self, node: Node) -> None:
        check_cancelled()
        super().execute(node)

    def compute(self, node: Compute | Segment) -> None:
        runner = self.variant.runners[node]
        if self.donated and isinstance(node, Segment) and node.states:
            memory = self.variant.device.memory
            placed = Placement(node.states, self.tensors, self.sizes, self.donated, memory)
            in_place = cast(InPlaceRunner, runner).in_place(placed.sizes, placed.buffers)
            self.tensors.update(zip(node.outputs, in_place(self.tensors), strict=True))
            self.tensors.update(placed.views)
        else:
            self.tensors.update(zip(node.outputs, runner(self.tensors, self.sizes), strict=True))

    def loop(self, node: Loop) -> list[Any]:
        results, body = None, node.body.nodes
        if len(body) == 1 and dims.evaluate(node.limit, self.sizes) >= _FEWEST_NATIVE_TRIPS:
            runner = self.variant.runners.get(body[0])
            if isinstance(runner, LoopingRunner):
                results = runner.looped(node, self.tensors, self.sizes)
        return super().loop(node) if results is None else results

    def download(self, tensor: Any) -> Array:
        return self.variant.device.download(tensor)
