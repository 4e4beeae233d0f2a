"""Checks up front for unsupported operators, recursive functions and too many nodes."""

from __future__ import annotations

from collections.abc import Mapping

from planish.errors import ModelError
from planish.frontends.limits import MOST_NESTING, TOO_DEEP, check_supported
from planish.frontends.onnx import registry, schemas
from planish.frontends.onnx.model import Function, Functions, Graph, Model, Node, function_for

_SEARCHES = ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")


def check_support(model: Model) -> None:
    survey = _Survey(model.functions)
    count = survey.graph(model.graph, model.opsets, "", 0)
    check_supported(survey.unsupported, count)


class _Survey:
    def __init__(self, functions: Functions) -> None:
        self.unsupported: dict[str, dict[str, None]] = {}
        """For each operator, the nodes that use it."""
        self._functions = functions
        self._sizes: dict[Function, int | None] = {}

    def graph(self, graph: Graph, opsets: Mapping[str, int], place: str, depth: int) -> int:
        """Return how many nodes the graph stands for."""
        if depth > MOST_NESTING:
            raise ModelError(TOO_DEEP)
        count = len(graph.nodes)
        for node in graph.nodes:
            count += sum(self.graph(inner, opsets, place, depth + 1) for inner in node.graphs)
            if function := function_for(node, self._functions, opsets):
                count += self._function(function, node.operator, depth + 1)
            elif what := _lack(node, opsets.get(node.domain)):
                self.unsupported.setdefault(what, {})[f"node {node.label!r}{place}"] = None
        return count

    def _function(self, function: Function, name: str, depth: int) -> int:
        if function not in self._sizes:
            self._sizes[function] = None
            place = f" of function {name!r}"
            self._sizes[function] = self.graph(function.body, function.opsets, place, depth)
        size = self._sizes[function]
        if size is None:
            raise ModelError(f"function {name!r} calls itself")
        return size


def _lack(node: Node, opset: int | None) -> str | None:
    """Name the node's operator if it is not supported."""
    name = node.full_operator
    if opset is None:
        return f"{name} (the model imports no opset of its domain)"
    newest = registry.NEWEST_OPSETS.get(node.domain, opset)
    if opset > newest:
        return f"{name} (opset {opset} is newer than {newest}, the newest that planish knows)"
    if registry.find(node.domain, node.operator, opset) or schemas.has_body(node, opset):
        return None
    if node.domain == "com.microsoft" and node.operator in _SEARCHES:
        return (
            f"{name} (a whole search, which is left to ONNX Runtime and its execution "
            "providers: run the model there, or compile its decoder alone)"
        )
    return f"{name} (opset {opset})"
