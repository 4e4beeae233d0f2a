"""Runs a pipeline of passes over a graph and the graphs nested in it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TypeAlias, TypeVar

from planish import progress
from planish.ir.graph import Graph
from planish.ir.verifier import Verifier
from planish.rewrite.uses import Uses

Pass: TypeAlias = Callable[[Graph], Graph]
"""A function, or a `functools.partial` that gives one its options. The function names the pass."""
Pipeline: TypeAlias = Sequence[Pass]

F = TypeVar("F", bound=Callable[..., Graph])

_WHOLE_PROGRAM: set[object] = set()


def whole_program(function: F) -> F:
    """Mark a pass that visits nested graphs itself. Any other is run on each graph in turn."""
    _WHOLE_PROGRAM.add(function)
    return function


def name_of(step: Pass) -> str:
    return _function_of(step).__name__


def stages(graph: Graph, pipeline: Pipeline) -> Iterator[tuple[str, Graph]]:
    """Run the passes in order, and yield the name and the result of each.

    With PLANISH_VERIFY=1, as in the tests, every graph on the way is verified.
    """
    verifier = Verifier(graph) if os.environ.get("PLANISH_VERIFY") == "1" else None
    if verifier:
        verifier.check(graph, "the front end")
    for step in pipeline:
        name = name_of(step)
        progress.report(f"optimising: {name}")
        graph = step(graph) if _function_of(step) in _WHOLE_PROGRAM else _everywhere(step, graph)
        if verifier:
            verifier.check(graph, name)
        yield name, graph


def optimise(graph: Graph, pipeline: Pipeline) -> Graph:
    """Run the passes in order, and return the result of the last."""
    for _, result in stages(graph, pipeline):
        graph = result
    return graph


def _function_of(step: Pass) -> Callable[..., Graph]:
    return step.func if isinstance(step, partial) else step


def _everywhere(step: Pass, graph: Graph) -> Graph:
    """Apply a pass to a graph and to those nested in it, which see the same weights."""
    weights = cache(lambda: frozenset(Uses(graph).weights))

    def inner(nested: Graph) -> Graph:
        informed = replace(nested, constants=graph.constants, outer_weights=weights())
        return replace(_everywhere(step, informed), constants={}, outer_weights=frozenset())

    return step(replace(graph, nodes=tuple(node.with_graphs(inner) for node in graph.nodes)))
