"""Graphs, and the primitives that are their nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from planish.ir import dims
from planish.ir.dims import Dim, Index, Shape, Symbol
from planish.ir.dtypes import Array, DType
from planish.ir.expr import TRUE, Expr, Load, Value, const, loads_in, only_if, select
from planish.ir.reductions import reductions_in
from planish.ir.scalar import Op
from planish.ir.terms import substitute, variables_of


@dataclass(frozen=True, eq=False)
class Node:
    origins: tuple[str, ...] = field(default=(), kw_only=True)
    """The names of the model's nodes that this one came from."""

    @property
    def inputs(self) -> tuple[Value, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[Value, ...]:
        raise NotImplementedError

    @property
    def binds_sizes(self) -> bool:
        """Whether later sizes may depend on it, so that it runs even if its outputs go unused."""
        return False

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Self:
        """Return this node with each of its nested graphs changed."""
        return self

    @property
    def graphs(self) -> list[Graph]:
        """The graphs that are nested in this node."""
        found: list[Graph] = []

        def note(graph: Graph) -> Graph:
            found.append(graph)
            return graph

        self.with_graphs(note)
        return found


@dataclass(frozen=True, eq=False)
class Compute(Node):
    """A node that becomes generated code. `body` is in terms of the output's `axes`."""

    output: Value
    body: Expr

    @property
    def axes(self) -> Shape:
        return dims.axes(self.output.shape)

    @property
    def terms(self) -> tuple[Any, ...]:
        return (self.body,)

    def with_terms(self, change: Callable[[Any], Any]) -> Self:
        return replace(self, body=change(self.body))

    @cached_property
    def loads(self) -> list[Load]:
        return loads_in(*self.terms)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """Every size that it depends on."""
        sizes = [dim for value in (self.output, *self.inputs) for dim in value.shape]
        sizes += [index.extent for index in self.loops]
        return frozenset(v for v in variables_of(*self.terms, *sizes) if isinstance(v, Symbol))

    @property
    def loops(self) -> list[Index]:
        """The indices that it runs over besides its axes."""
        return [index for r in reductions_in(*self.terms) for index in r.over]

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(load.value for load in self.loads))

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (self.output,)


@dataclass(frozen=True, eq=False)
class Map(Compute):
    """Each element is `body` at its index."""

    def inlined(self, load: Load) -> Expr:
        """Return what a load of the output would give, without the output."""
        pairs = zip(self.axes, load.index, strict=True)
        element = substitute(self.body, {axis: i for axis, i in pairs if isinstance(axis, Index)})
        if load.mask is TRUE:
            return element
        return select(load.mask, only_if(load.mask, element, load.index), const(0, element.dtype))


@dataclass(frozen=True, eq=False)
class Scan(Compute):
    """Each element is `body` combined by `op` along `axis`, up to and including its own index."""

    axis: int
    op: Op

    @property
    def accumulator(self) -> DType:
        """Sums and products of floats run in float64, for their errors add up along the axis."""
        drifts = self.body.dtype.is_float and self.op in (Op.add, Op.mul)
        return DType.float64 if drifts else self.body.dtype


@dataclass(frozen=True, eq=False)
class Sort(Compute):
    """The int64 indices that sort `body` along `axis`. Ties keep their order; NaN is greatest."""

    axis: int
    descending: bool
    needed: Dim
    skipped: Dim
    """Only the results in [skipped, needed) are read; a back end may leave the rest undefined."""

    @property
    def terms(self) -> tuple[Any, ...]:
        return (self.body, self.needed, self.skipped)

    def with_terms(self, change: Callable[[Any], Any]) -> Self:
        body, needed, skipped = map(change, self.terms)
        return replace(self, body=body, needed=needed, skipped=skipped)


@dataclass(frozen=True, eq=False)
class Suppress(Sort):
    """A sort along the last axis that leaves elements out, and fills up its results with -1.

    An element's key is `body` with `earlier` at its own position. It is left out if that is NaN, or
    if `body` is NaN with `earlier` at the position of any result before it.
    """

    earlier: Index

    @property
    def loops(self) -> list[Index]:
        return [self.earlier, *super().loops]


@dataclass(frozen=True, eq=False)
class Iterate(Compute):
    """Each element starts as its position along the last axis, and is replaced `steps` times by
    `body`, in which `state` is its value so far. A back end may stop once it no longer changes."""

    state: Index
    steps: int

    @property
    def loops(self) -> list[Index]:
        return [self.state, *super().loops]


@dataclass(frozen=True, eq=False)
class Scatter(Compute):
    """`body`, and then for each index `over` where `mask` holds, `update` written at `target`.

    Updates to one element are combined by `op`; with none, the last in row-major order wins.
    """

    over: tuple[Index, ...]
    target: tuple[Dim, ...]
    update: Expr
    mask: Expr
    op: Op | None

    @property
    def terms(self) -> tuple[Any, ...]:
        return (self.body, *self.target, self.update, self.mask)

    @property
    def loops(self) -> list[Index]:
        return [*self.over, *super().loops]

    def with_terms(self, change: Callable[[Any], Any]) -> Self:
        body, *target, update, mask = map(change, self.terms)
        return replace(self, body=body, target=tuple(target), update=update, mask=mask)

    @property
    def in_place(self) -> bool:
        """Whether it changes a value that an earlier node of its segment has computed.

        Only `update_in_place` makes these. Until that pass, each value is written once.
        """
        return isinstance(self.body, Load) and self.body.value is self.output


@dataclass(frozen=True, eq=False)
class SliceUpdate(Scatter):
    """A scatter that writes no element twice, so that its updates can run in parallel."""


@dataclass(frozen=True, eq=False)
class FirstPiece(SliceUpdate):
    """Later updates in place write all the rest, so `body` need not be stored."""


@dataclass(frozen=True, eq=False)
class Append(SliceUpdate):
    """Writes rows along `axis` of a KV cache. `body` loads the cache as it was.

    What that load masks off is spare capacity: a back end that works in place need not clear it.
    """

    axis: int


@dataclass(frozen=True, eq=False)
class ReadSizes(Node):
    """Binds each symbol to an element of an int64 tensor, so that later sizes can depend on it."""

    source: Value
    symbols: tuple[Symbol, ...]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.source,)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return ()

    @property
    def binds_sizes(self) -> bool:
        return True


@dataclass(frozen=True)
class State:
    """Inputs of one type and shape, each with the result that replaces it, such as KV caches.

    A result repeats its input but for a scatter's updates, and any new rows along `axis`. So if the
    caller donates the input, the result can take its memory. The graph means the same either way.
    """

    pairs: tuple[tuple[Value, Value], ...]
    axis: int
    filled: Symbol
    """How many of a result's last rows are copied or cleared before the updates."""
    capacities: tuple[Symbol, ...]
    """If they can grow: how many rows the inputs, and the results, have memory for."""


@dataclass(frozen=True, eq=False)
class Segment(Node):
    """A run of kernels that is one native call, or one CUDA graph."""

    nodes: tuple[Compute, ...]
    results: tuple[Value, ...]
    """What outlives the segment. Every other value that it computes lives in the arena."""
    prepares: bool = False
    """Whether it works on weights alone, and so runs once."""
    offsets: Mapping[Value, Dim] = field(default_factory=dict)
    arena_bytes: Dim = 0
    states: tuple[State, ...] = ()
    interleaved: tuple[range, ...] = ()
    """Runs of nodes that may take turns on parts of their values, so all are alive at once."""

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        own = {node.output for node in self.nodes}
        return tuple({v: None for node in self.nodes for v in node.inputs if v not in own})

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.results

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        found = frozenset().union(*(node.symbols for node in self.nodes))
        return tuple(sorted(found, key=str))

    @cached_property
    def parameters(self) -> tuple[Symbol, ...]:
        """The sizes that its code takes: its symbols, and those that place its state."""
        return (*self.symbols, *(s for x in self.states for s in (x.filled, *x.capacities)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Sealed(Segment):
    """A compiled segment without its nodes, which a run has no need of."""

    inputs: tuple[Value, ...] = ()
    symbols: tuple[Symbol, ...] = ()

    @staticmethod
    def of(segment: Segment) -> Sealed:
        memory = segment.offsets, segment.arena_bytes, segment.states
        return Sealed(
            (),
            segment.results,
            segment.prepares,
            *memory,
            inputs=segment.inputs,
            symbols=segment.symbols,
        )


@dataclass(frozen=True, eq=False)
class Requirement:
    """A condition on sizes without which a run is an error. `message` has a {} for each shown."""

    condition: Expr
    message: str
    shown: tuple[Dim | Shape, ...] = ()

    def explain(self, sizes: Mapping[Symbol, int] | None = None) -> str:
        def show(item: Dim | Shape) -> object:
            if isinstance(item, tuple):
                return [show(dim) for dim in item]
            return item if sizes is None else dims.evaluate(item, sizes)

        return self.message.format(*map(show, self.shown))


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. A nested graph may use its parents' values."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    constants: Mapping[Value, Array] = field(default_factory=dict)
    """The outermost graph holds them all."""
    requirements: tuple[Requirement, ...] = ()
    outer_weights: frozenset[Value] = frozenset()
    """While a pass works on a nested graph: what its parents make of constants alone."""

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def with_nodes(self, nodes: Iterable[Node]) -> Graph:
        return replace(self, nodes=tuple(nodes)).pruned()

    def pruned(self) -> Graph:
        """Return the graph without the nodes that no output needs."""
        needed = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if node.binds_sizes or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=tuple(reversed(kept)))
