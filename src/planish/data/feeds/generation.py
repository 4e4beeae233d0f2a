"""Makes up seeded inputs that a model can really run on.

The graph says which inputs are indices, and into how large a table. Names hint at the rest.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from planish.data.feeds.graphs import all_nodes, inputs_for, sizes_for
from planish.data.feeds.sizes import Shapes, candidate_shapes
from planish.errors import InputError, PlanishError
from planish.executable.signature import Port, Source
from planish.ir import dims
from planish.ir.dtypes import Array, Container, DType
from planish.ir.evaluator import Evaluator
from planish.ir.expr import Apply, Computed, Value, loads_in
from planish.ir.graph import Compute, Graph
from planish.ir.reductions import anchor_of
from planish.ir.requirements import check_requirements
from planish.ir.scalar import Op
from planish.ir.terms import variables_of, walk
from planish.rewrite.analysis import has_checks

_NEED_FRACTIONS = {Op.sqrt, Op.log, Op.log1p, Op.pow, Op.asin, Op.acos, Op.atanh}
_WORDS = np.array(["anvil", "hammer", "Copper", "tin", "smooth", "sheet"], object)
_ITEMS = 3
"""In a sequence or a map."""


@dataclass
class _Uses:
    """What a graph does with its inputs, by name."""

    tables: dict[str, int] = field(default_factory=dict)
    """The size of the smallest axis that the input indexes."""
    fractions: set[str] = field(default_factory=set)


def make_inputs(
    source: Source, asked: Mapping[str, Sequence[int]], batch: int, seed: int
) -> dict[str, Any]:
    """`asked` has the shapes of some inputs, and the sizes of some dimensions."""
    first_failure = None
    for shapes in candidate_shapes(source, asked, batch):
        try:
            return _of_shapes(source, shapes, seed)
        except PlanishError as error:
            first_failure = first_failure or error
    raise InputError(f"cannot make up valid inputs; give --inputs or --shape: {first_failure}")


def _of_shapes(source: Source, shapes: Shapes, seed: int) -> dict[str, Any]:
    def make(uses: _Uses) -> dict[str, Any]:
        maker = _Maker(np.random.default_rng(seed), shapes, uses)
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
            return feeds


def _uses(graph: Graph, sizes: Mapping[dims.Symbol, int]) -> _Uses:
    uses = _Uses()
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


def _check_indices(graph: Graph, feeds: Mapping[str, Any]) -> None:
    """Evaluate the nodes that check an index, as far as that takes no matrix product."""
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


@dataclass
class _Maker:
    random: np.random.Generator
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
        elif name in self.uses.fractions or re.search("(^|_)(var|variance|scale)$", name.lower()):
            elements = self.random.uniform(0.1, 0.9, shape)
        else:
            elements = self.random.standard_normal(shape)
        return np.asarray(elements).astype(dtype.numpy)

    def _mask(self, shape: tuple[int, ...]) -> Any:
        """The first item of the batch is whole, and the others end in padding."""
        if len(shape) < 2:
            return np.ones(shape)
        length = shape[-1]
        lengths = self.random.integers((length + 1) // 2, max(length, 2), shape[0])
        lengths[:1] = length
        rows = np.arange(length) < lengths.reshape(-1, *[1] * (len(shape) - 1))
        return np.broadcast_to(rows, shape).copy()

    def _integers(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Any:
        low, high = dtype.limits
        table = self.uses.tables.get(name)
        if "position" in name.lower() and shape:
            positions = np.arange(shape[-1]) % (table or high)
            return np.broadcast_to(positions, shape).copy()
        if table is not None:
            return self.random.integers(0, min(table, high + 1), shape)
        if dtype.bits <= 8:
            return self.random.integers(low, high + 1, shape)
        if len(shape) > 1 and any(self.shapes[ids] == shape for ids in self.uses.tables):
            return self._mask(shape)  # Whatever its name, what comes with token ids is one.
        # These suit a count, a length or a divisor.
        return self.random.integers(1, 5, shape)
