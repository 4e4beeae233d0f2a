"""Builds the graph that a pass returns: replaces nodes, adds maps and redirects loads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, Value
from planish.ir.graph import Compute, Graph, Map, Node
from planish.ir.reductions import Attend, Dot, anchor_of
from planish.ir.terms import Term, Visit, rewrite, substitute, swapped, with_children
from planish.rewrite.matching import Matcher

N = TypeVar("N", bound=Node)
C = TypeVar("C", bound=Compute)
A = TypeVar("A", bound=Dot | Attend)


class Rewriter(Matcher):
    """One walk over a graph, first node to last, which makes a new graph.

    Uses and matches are those of the old graph. Nodes that the new one does not need are dropped.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.nodes: list[Node] = []
        """The new graph's, so far."""
        self._redirects: dict[Value, Callable[[Load], Expr]] = {}
        self._stored: dict[object, Value] = {}
        self._origins: tuple[str, ...] = ()

    # Walks. In each, `change` returns None to keep what it was given.

    def replace_nodes(self, kind: type[N], change: Callable[[N], Node | None]) -> Graph:
        """Offer each node of a kind to `change`. What that adds goes before the node."""
        for node in map(self.redirected, self.graph.nodes):
            self._origins = node.origins
            self.nodes.append((change(node) if isinstance(node, kind) else None) or node)
        return self.graph.with_nodes(self.nodes)

    def replace_maps(self, change: Callable[[Map], Node | None]) -> Graph:
        return self.replace_nodes(Map, change)

    def replace_anchors(
        self, kind: type[A], change: Callable[[A, tuple[Index, ...]], Expr | None]
    ) -> Graph:
        """Offer each map's `Dot` or `Attend` to `change`, with the map's axes."""

        def changed(node: Map) -> Map | None:
            anchor = anchor_of(node.body)
            if not isinstance(anchor, kind):
                return None
            new = change(anchor, dims.indices_in(node.axes))
            return None if new is None else replace(node, body=swapped(node.body, anchor, new))

        return self.replace_maps(changed)

    def with_nodes(self, nodes: Iterable[Node]) -> Graph:
        """For a pass that makes its own walk: return the graph of these nodes, redirected."""
        return self.graph.with_nodes(map(self.redirected, nodes))

    # Adding maps

    def store(
        self,
        indices: Sequence[Dim],
        element: Expr,
        dtype: DType,
        origins: tuple[str, ...] | None = None,
    ) -> Value:
        """Add the map whose axes are `indices`, where 0 stands for an axis of size 1.

        An equal map that was stored before is used again.
        """
        shape = tuple(i.extent if isinstance(i, Index) else 1 for i in indices)
        pairs = zip(indices, dims.axes(shape), strict=True)
        body = substitute(element, {old: new for old, new in pairs if isinstance(old, Index)})
        if (body, shape, dtype) not in self._stored:
            value = self._stored[body, shape, dtype] = Value(dtype, shape)
            self.nodes.append(Map(value, body, origins=origins or self._origins))
        return self._stored[body, shape, dtype]

    def staged(self, indices: Sequence[Dim], element: Expr) -> Expr:
        """Store `element` and return the load that stands for it."""
        return expr.load(self.store(indices, element, element.dtype), indices)

    # Redirecting loads

    def redirect(self, value: Value, replacement: Callable[[Load], Expr]) -> None:
        """Replace each load of `value` in the nodes still to come."""
        self._redirects[value] = replacement

    def inline(self, node: Map) -> None:
        """Replace each load of the map's output, in the nodes still to come, by its body."""
        self.redirect(node.output, node.inlined)

    def redirected(self, node: N) -> N:
        def replacement(load: Load) -> Expr | None:
            return self._redirects[load.value](load) if load.value in self._redirects else None

        while isinstance(node, Compute) and not self._redirects.keys().isdisjoint(node.inputs):
            node = replace_loads(node, replacement)
        return node


def replace_loads(node: C, replacement: Callable[[Load], Expr | None]) -> C:
    """Rewrite each load for which `replacement` has something; what it returns is left as is."""

    def rule(term: Term, visit: Visit) -> Any:
        if not term.reads_memory:
            return term
        if isinstance(term, Load):
            term = with_children(term, map(visit, term.children))
            new = replacement(term) if isinstance(term, Load) else None
            return term if new is None else new
        return None

    return node.with_terms(lambda term: rewrite(term, rule))


def load_from(value: Value, load: Load) -> Expr:
    """Return a load with the same index and mask, of another value."""
    return Load(value, load.index, load.mask)
