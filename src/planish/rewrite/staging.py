"""Lets a pass store part of a map's work in a map of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.terms import substitute
from planish.rewrite.analysis import weight_values


class Stager:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._weights = weight_values(graph)
        self._nodes: list[Node] = []
        self._stored: dict[object, Value] = {}
        self._origins: tuple[str, ...] = ()

    def rewritten(self, change: Callable[[Map], Map]) -> Graph:
        """Change every map. What `change` stores meanwhile goes before it."""
        for node in self._graph.nodes:
            self._origins = node.origins
            self._nodes.append(change(node) if isinstance(node, Map) else node)
        return self._graph.with_nodes(self._nodes)

    def is_weight(self, x: Expr) -> bool:
        return self._weights.issuperset(load.value for load in expr.loads_in(x))

    def store(self, indices: Sequence[Dim], element: Expr, dtype: DType) -> Value:
        """Add the map whose axes are `indices`, where 0 stands for an axis of size 1."""
        shape = tuple(i.extent if isinstance(i, Index) else 1 for i in indices)
        pairs = zip(indices, dims.axes(shape), strict=True)
        body = substitute(element, {old: new for old, new in pairs if isinstance(old, Index)})
        if (body, shape, dtype) not in self._stored:
            value = self._stored[body, shape, dtype] = Value(dtype, shape)
            self._nodes.append(Map(value, body, origins=self._origins))
        return self._stored[body, shape, dtype]

    def staged(self, indices: Sequence[Dim], element: Expr) -> Expr:
        """Store `element` and return the load that stands for it."""
        return expr.load(self.store(indices, element, element.dtype), indices)
