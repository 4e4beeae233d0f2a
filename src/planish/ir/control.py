"""Nodes that the host runs: branches, loops, and calls for what is not tensor arithmetic.

Each size of a result that is a bare symbol is bound from the real tensor. A nested graph uses its
parents' values and symbols directly.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from planish.ir.dims import Dim, Symbol
from planish.ir.expr import Expr, Value
from planish.ir.graph import Graph, Node


@dataclass(frozen=True, eq=False)
class Control(Node):
    results: tuple[Value, ...]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.results

    @property
    def binds_sizes(self) -> bool:
        return any(isinstance(size, Symbol) for value in self.results for size in value.shape)


@dataclass(frozen=True, eq=False)
class If(Control):
    """The outputs of one graph or the other. The condition is on sizes."""

    condition: Expr
    then: Graph
    otherwise: Graph

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys((*_captures(self.then), *_captures(self.otherwise))))

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Self:
        return replace(self, then=change(self.then), otherwise=change(self.otherwise))


@dataclass(frozen=True, eq=False)
class Loop(Control):
    """Runs `body` for each `index` below `limit`.

    The body takes the carried values. It returns their next values, then the items to be stacked
    along a new first axis, then, if the loop `stops` early, whether to go on.
    """

    index: Symbol
    limit: Dim
    initial: tuple[Value, ...]
    body: Graph
    stops: bool

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys((*self.initial, *_captures(self.body))))

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Self:
        return replace(self, body=change(self.body))


@dataclass(frozen=True, eq=False)
class HostCall(Control):
    """A function of `ir.host`, by name. It is given each value on the host, each dim as an int."""

    function: str
    arguments: tuple[Value | Dim, ...]
    attributes: Mapping[str, int | str] = field(default_factory=dict)

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple({x: None for x in self.arguments if isinstance(x, Value)})

    @property
    def binds_sizes(self) -> bool:
        """A size that an argument has is bound already."""
        known = {size for value in self.inputs for size in value.shape}
        return any(isinstance(n, Symbol) and n not in known for x in self.results for n in x.shape)


def _captures(graph: Graph) -> list[Value]:
    own = {*graph.inputs, *graph.producers}
    used = (*(value for node in graph.nodes for value in node.inputs), *graph.outputs)
    return [value for value in used if value not in own]
