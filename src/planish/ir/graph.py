"""Graphs, and the primitives that are their nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from planish.ir import dims
from planish.ir.dims import Dim, Index, Shape, Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import TRUE, Expr, Load, Value, const, loads_in, only_if, select
from planish.ir.scalar import Op
from planish.ir.terms import substitute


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

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Self:
        """Return this node with each of its nested graphs changed."""
        return self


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

    @property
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
        return select(load.mask, only_if(load.mask, element), const(0, element.dtype))


@dataclass(frozen=True, eq=False)
class Scan(Compute):
    """Each element is `body` combined by `op` along `axis`, up to and including its own index."""

    axis: int
    op: Op


@dataclass(frozen=True, eq=False)
class Sort(Compute):
    """The int64 indices that sort `body` along `axis`. Ties keep their order; NaN is greatest."""

    axis: int
    descending: bool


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

    def with_terms(self, change: Callable[[Any], Any]) -> Self:
        body, *target, update, mask = map(change, self.terms)
        return replace(self, body=body, target=tuple(target), update=update, mask=mask)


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

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def pruned(self) -> Graph:
        """Return the graph without the nodes that no output needs."""
        needed = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if isinstance(node, ReadSizes) or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=tuple(reversed(kept)))
