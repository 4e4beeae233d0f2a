"""Makes up seeded inputs that a model can really run on.

The graph says which inputs are indices, into how large a table, and which only scale random noise.
Names hint at the rest.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from planish.data.feeds.graphs import all_nodes, inputs_for, is_random, sizes_for
from planish.data.feeds.sizes import Shapes, candidate_shapes
from planish.data.values import tensors_in
from planish.errors import InputError, PlanishError
from planish.executable.signature import Port, Source
from planish.ir import dims
from planish.ir.control import If, Loop
from planish.ir.dims import Shape
from planish.ir.dtypes import Array, Container, DType
from planish.ir.evaluator import Evaluator, evaluate
from planish.ir.expr import Apply, Computed, Expr, Load, Value, loads_in
from planish.ir.graph import Compute, Graph, Map
from planish.ir.reductions import anchor_of
from planish.ir.requirements import check_requirements
from planish.ir.scalar import Op
from planish.ir.terms import variables_of, walk
from planish.rewrite.analysis import has_checks

_NEED_FRACTIONS = {Op.sqrt, Op.log, Op.log1p, Op.pow, Op.asin, Op.acos, Op.atanh}
_WORDS = np.array(["anvil", "hammer", "Copper", "tin", "smooth", "sheet"], object)
_ITEMS = 3
"""In a sequence or a map."""
_MOST_SETTINGS = 8
"""An input with so few elements is taken for settings, and not for data."""
_MOST_EVALUATED_BYTES = 4 << 20
_SAMPLE_RATE = 16_000

_LENGTHS = re.compile(r"(?!.*(past|max|min))(.*_|seq)?(len|lens|length|lengths)$")
_RATE = re.compile(r"(.*_)?(sr|sampl(e|ing)_?rate)$")
_FACTOR = re.compile(r"(.*_)?(scales|speed|temperature|penalty|alpha)$")
_POSITIVE = re.compile(r"(.*_)?(var|variance|scale|sigma|std|threshold|eps|epsilon)$")


@dataclass
class _Uses:
    """What a graph does with its inputs, by name."""

    tables: dict[str, int] = field(default_factory=dict)
    """The size of the smallest axis that the input indexes."""
    fractions: set[str] = field(default_factory=set)
    noise_levels: set[tuple[str, Shape]] = field(default_factory=set)
    """Elements that multiply random numbers. Engines can agree only if these are 0."""


def make_inputs(
    source: Source, asked: Mapping[str, Sequence[int]], batch: int, seed: int
) -> dict[str, Any]:
    """`asked` has the shapes of some inputs, and the sizes of some dimensions."""
    failures = []
    for shapes in candidate_shapes(source, asked, batch):
        try:
            return _of_shapes(source, shapes, seed)
        except PlanishError as error:
            failures.append(f"{error}\n{advice(shapes)}")
    raise InputError(f"cannot make up valid inputs: {failures[0]}")


def advice(shapes: Mapping[str, Sequence[int]]) -> str:
    """Say what to do about made-up inputs that a model refuses. Small ones are the likely cause."""
    settings = [repr(name) for name, shape in shapes.items() if math.prod(shape) <= _MOST_SETTINGS]
    doubtful = f"the values of {', '.join(settings)}" if settings else "their values or shapes"
    return (
        f"The inputs were made up, and {doubtful} may not suit the model. "
        "Give real ones with --inputs, or other sizes with --shape."
    )


def _of_shapes(source: Source, shapes: Shapes, seed: int) -> dict[str, Any]:
    def make(uses: _Uses) -> dict[str, Any]:
        maker = _Maker(np.random.default_rng(seed), source.inputs, shapes, uses)
        return {port.name: maker.value(port, port.containers) for port in source.inputs}

    # Zero is an index into any table, and an axis of any tensor.
    cautious = make(_Uses(dict.fromkeys(shapes, 1)))
    graph, guards = source.build(cautious)
    sizes = sizes_for(graph, cautious)
    check_requirements(graph.requirements, sizes)
    uses = _uses(graph, sizes)
    while True:
        feeds = make(uses) | guards.fed
        try:
            _check_indices(graph, feeds)
        except PlanishError:
            if max(uses.tables.values(), default=1) == 1:
                raise
            # The model adds something to an index before it uses it.
            uses.tables = {name: (size + 1) // 2 for name, size in uses.tables.items()}
        else:
            _check_branches(graph, feeds)
            return feeds


def _uses(graph: Graph, sizes: Mapping[dims.Symbol, int]) -> _Uses:
    uses = _Uses(noise_levels=_noise_levels(graph))
    made_of = {value: {value.name} for value in graph.inputs}

    def inputs_in(*terms: Any) -> set[str]:
        return {name for load in loads_in(*terms) for name in made_of.get(load.value, ())}

    for node in all_nodes(graph):
        if not isinstance(node, Compute) or made_of.keys().isdisjoint(node.inputs):
            continue
        found = list(walk(*node.terms))
        for term in found:
            if isinstance(term, Computed) and variables_of(term.extent) <= sizes.keys():
                size = max(dims.evaluate(term.extent, sizes), 1)
                for name in inputs_in(term.source):
                    uses.tables[name] = min(uses.tables.get(name, size), size)
            elif isinstance(term, Apply) and term.op in _NEED_FRACTIONS:
                direct = {load.value for load in loads_in(term)}.intersection(graph.inputs)
                uses.fractions.update(value.name for value in direct)
        if node.output.dtype.is_integer:
            made_of[node.output] = inputs_in(*node.terms)
    return uses


def _noise_levels(graph: Graph) -> set[tuple[str, Shape]]:
    """Follow random numbers until an element of a small input multiplies them."""
    settings = [x for x in graph.inputs if x.dtype.is_float and x.size in range(_MOST_SETTINGS + 1)]
    copies: dict[Value, tuple[str, Shape]] = {}
    noisy: set[Value] = set()
    levels = set()

    def setting(x: Expr) -> tuple[str, Shape] | None:
        if not isinstance(x, Load):
            return None
        is_direct = x.value in settings and not variables_of(*x.index)
        return (x.value.name, x.index) if is_direct else copies.get(x.value)

    for node in all_nodes(graph):
        body = node.body if isinstance(node, Map) else None
        if body is not None and (copied := setting(body)):
            copies[node.outputs[0]] = copied
        elif is_random(node) or not noisy.isdisjoint(node.inputs):
            factors = body.operands if isinstance(body, Apply) and body.op is Op.mul else ()
            found = set(filter(None, map(setting, factors)))
            levels |= found
            noisy.update(() if found else node.outputs)
    return levels


def _check_indices(graph: Graph, feeds: Mapping[str, Any]) -> None:
    """Evaluate the nodes that check an index, as far as that takes no matmul."""
    evaluator = Evaluator(dict(graph.constants), {})
    evaluator.bind(graph.inputs, inputs_for(graph, feeds))
    cheap: dict[Value, Compute] = {}
    for node in graph.nodes:
        if isinstance(node, Compute) and node.symbols <= evaluator.sizes.keys():
            is_ready = all(value in cheap or value in evaluator.tensors for value in node.inputs)
            if is_ready and anchor_of(node.body) is None:
                cheap[node.output] = node
    checking = [value for value, node in cheap.items() if has_checks(*node.terms)]
    for node in Graph((), tuple(cheap.values()), tuple(checking)).pruned().nodes:
        evaluator.execute(node)


def _check_branches(graph: Graph, feeds: Mapping[str, Any]) -> None:
    """Run a small model that has branches, as only that tells what the one taken requires."""
    nodes = list(all_nodes(graph))
    arrays = (*graph.constants.values(), *(x for _, x in tensors_in(feeds)))
    is_small = sum(array.nbytes for array in arrays) <= _MOST_EVALUATED_BYTES
    may_not_end = any(isinstance(node, Loop) and node.stops for node in nodes)
    if is_small and not may_not_end and any(isinstance(node, If) for node in nodes):
        evaluate(graph, inputs_for(graph, feeds))


@dataclass
class _Maker:
    random: np.random.Generator
    ports: Sequence[Port]
    shapes: Shapes
    uses: _Uses

    def value(self, port: Port, containers: Sequence[Container]) -> Any:
        if port.dtype is None:
            raise InputError(f"input {port.name!r} has no element type")
        match containers:
            case []:
                return self._tensor(port.name, DType.of(port.dtype), self.shapes[port.name])
            case [Container.optional, *inner]:
                return self.value(port, inner)
            case [Container.sequence, *inner]:
                return [self.value(port, inner) for _ in range(_ITEMS)]
        keys = _WORDS if containers[0] is Container.string_map else range(_ITEMS)
        items = self._tensor(port.name, DType.of(port.dtype), (_ITEMS,))
        return dict(zip(keys, items.tolist(), strict=False))

    def _tensor(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Array:
        if dtype is DType.string:
            elements = self.random.choice(_WORDS, shape)
        elif "mask" in name.lower() or (dtype is DType.bool and len(shape) > 1):
            elements = self._mask(shape)
        elif dtype is DType.bool:
            elements = self.random.integers(0, 2, shape)
        elif dtype.is_integer:
            elements = self._integers(name, dtype, shape)
        else:
            elements = self._floats(name, shape)
        return np.asarray(elements).astype(dtype.numpy)

    def _floats(self, name: str, shape: tuple[int, ...]) -> Any:
        if _FACTOR.match(name.lower()) and math.prod(shape) <= _MOST_SETTINGS:
            elements = np.ones(shape)
        elif name in self.uses.fractions or _POSITIVE.match(name.lower()):
            elements = self.random.uniform(0.1, 0.9, shape)
        else:
            elements = self.random.standard_normal(shape)
        for index in (index for owner, index in self.uses.noise_levels if owner == name):
            elements[tuple(map(dims.estimate, index))] = 0
        return elements

    def _lengths(self, length: int, count: int) -> Any:
        """The first item of the batch is whole, and the others end in padding."""
        lengths = self.random.integers((length + 1) // 2, max(length, 2), count)
        lengths[:1] = length
        return lengths

    def _measured_axis(self, name: str) -> int | None:
        """Return the size of the axis that an input of lengths is about: one that is no batch."""
        [own] = (port for port in self.ports if port.name == name)
        others = [x for x in self.ports if x is not own and len(self.shapes[x.name]) > 1]
        if not others:
            return None
        data = max(others, key=lambda port: port.name.split("_")[0] == name.split("_")[0])
        shape = self.shapes[data.name]
        count = math.prod(self.shapes[name])
        batch = shape.index(count) if count in shape else 0
        axes = [axis for axis in range(len(shape)) if axis != batch]
        dynamic = [axis for axis in axes if not data.shape or not isinstance(data.shape[axis], int)]
        return shape[(dynamic or axes)[0]]

    def _mask(self, shape: tuple[int, ...]) -> Any:
        if len(shape) < 2:
            return np.ones(shape)
        length = shape[-1]
        lengths = self._lengths(length, shape[0])
        rows = np.arange(length) < lengths.reshape(-1, *[1] * (len(shape) - 1))
        return np.broadcast_to(rows, shape).copy()

    def _integers(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Any:
        low, high = dtype.limits
        table = self.uses.tables.get(name)
        if "position" in name.lower() and shape:
            positions = np.arange(shape[-1]) % (table or high)
            return np.broadcast_to(positions, shape).copy()
        if _RATE.match(name.lower()) and high >= _SAMPLE_RATE:
            return np.full(shape, _SAMPLE_RATE)
        is_per_item = math.prod(shape[1:]) == 1
        if _LENGTHS.match(name.lower()) and is_per_item and (size := self._measured_axis(name)):
            return self._lengths(min(size, high), math.prod(shape)).reshape(shape)
        if table is not None:
            return self.random.integers(0, min(table, high + 1), shape)
        if dtype.bits <= 8:
            return self.random.integers(low, high + 1, shape)
        if len(shape) > 1 and any(self.shapes[ids] == shape for ids in self.uses.tables):
            return self._mask(shape)  # Whatever its name, what comes with token ids is one.
        # These suit a count, a length or a divisor.
        return self.random.integers(1, 5, shape)
