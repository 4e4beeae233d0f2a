"""Every pass, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from planish import progress
from planish.ir.graph import Graph
from planish.numerics.precision import Precision
from planish.passes.attention import recognise_attention
from planish.passes.fusion import fuse
from planish.passes.layout import choose_layouts
from planish.passes.memory import plan_memory
from planish.passes.precision import narrow_matmuls
from planish.passes.quantized_matmuls import recognise_quantized_matmuls
from planish.passes.quantized_weights import keep_weights_quantized
from planish.passes.requantization import shorten_requantization
from planish.passes.segments import cut_segments, hoist_weights
from planish.passes.simplify import simplify
from planish.passes.trimming import trim_unread
from planish.passes.variance import stabilise_variance
from planish.passes.widened import narrow_widened_attention
from planish.rewrite.analysis import weight_values

Pass = Callable[[Graph], Graph]


def stages(
    graph: Graph,
    before_fusion: Sequence[Pass] = (),
    after_fusion: Sequence[Pass] = (),
    precision: Precision | None = None,
) -> Iterator[tuple[str, Graph]]:
    """Yield each pass's name and result. A device adds passes of its own at two points."""
    for step in (
        simplify,
        stabilise_variance,
        trim_unread,
        recognise_attention,
        narrow_widened_attention,
        recognise_quantized_matmuls,
        keep_weights_quantized,
        *before_fusion,
    ):
        progress.report(f"optimising: {step.__name__}")
        graph = _everywhere(step, graph)
        yield step.__name__, graph
    if precision is not None:
        graph = narrow_matmuls(graph, precision)
        yield narrow_matmuls.__name__, graph
    for step in (fuse, shorten_requantization, choose_layouts, *after_fusion):
        progress.report(f"optimising: {step.__name__}")
        graph = _everywhere(step, graph)
        yield step.__name__, graph
    graph = hoist_weights(graph)
    yield hoist_weights.__name__, graph
    for step in (cut_segments, plan_memory):
        graph = _everywhere(step, graph)
        yield step.__name__, graph


def optimise(
    graph: Graph,
    before_fusion: Sequence[Pass] = (),
    after_fusion: Sequence[Pass] = (),
    precision: Precision | None = None,
) -> Graph:
    for _, graph in stages(graph, before_fusion, after_fusion, precision):  # noqa: B007, B020
        pass
    return graph


def _everywhere(step: Pass, graph: Graph) -> Graph:
    """Apply a pass to a graph and to those nested in it, which see the same weights."""
    weights = cache(lambda: frozenset(weight_values(graph)))

    def inner(nested: Graph) -> Graph:
        informed = replace(nested, constants=graph.constants, outer_weights=weights())
        return replace(_everywhere(step, informed), constants={}, outer_weights=frozenset())

    return step(replace(graph, nodes=tuple(node.with_graphs(inner) for node in graph.nodes)))
