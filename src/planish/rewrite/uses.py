"""Use analysis: which nodes read each value, and which values are weights or pinned."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from planish.ir.expr import Expr, Value, loads_in
from planish.ir.graph import Compute, Graph, Node


class Uses:
    """Facts about one graph, each worked out when it is first asked for."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, in the graph's order."""
        users: dict[Value, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            for value in node.inputs:
                users[value].append(node)
        return users

    @cached_property
    def pinned(self) -> set[Value]:
        """The values seen outside generated code, which must keep their type and layout."""
        others = (node for node in self.graph.nodes if not isinstance(node, Compute))
        return {*self.graph.outputs, *(value for node in others for value in node.inputs)}

    @cached_property
    def weights(self) -> set[Value]:
        """The values that are the same on every call: constants, and what is computed from them."""
        fixed = {*self.graph.constants, *self.graph.outer_weights}
        for node in self.graph.nodes:
            if isinstance(node, Compute) and fixed.issuperset(node.inputs) and not node.symbols:
                fixed.add(node.output)
        return fixed

    def only_user(self, value: Value) -> Node | None:
        """Return the one node that reads a value, unless the value is pinned."""
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self.pinned else None

    def is_weight(self, x: Expr) -> bool:
        """Tell whether an expression reads nothing but weights."""
        return self.weights.issuperset(load.value for load in loads_in(x))
