"""Fuses the quantised or 16-bit copy of a value into the kernel that computes the value.

`fuse` already does so where the copy is the value's only user, and has its shape.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from planish.backends.gpu.codegen.emitter import stand_in
from planish.backends.gpu.terms import Kept
from planish.backends.kernel import Launch, encoded, launches
from planish.ir import expr
from planish.ir.expr import TRUE, Expr, Load, Value
from planish.ir.graph import Compute, Graph, Map, Node
from planish.ir.reductions import Reduction, anchor_of, reductions_in
from planish.ir.terms import swapped, walk
from planish.rewrite.rewriter import Rewriter
from planish.rewrite.uses import Uses


def quantize_before_views(graph: Graph) -> Graph:
    """Quantise a matmul's result before it is reshaped into heads, so that the two can fuse."""
    rewriter = Rewriter(graph)

    def sole_source(x: Expr) -> tuple[Load, Map] | None:
        match expr.loads_in(x):
            case [load] if load.mask is TRUE and rewriter.only_user(load.value):
                source = graph.producers.get(load.value)
                is_pointwise = not swapped(x, load, stand_in(load.dtype)).variables
                return (load, source) if isinstance(source, Map) and is_pointwise else None
        return None

    def moved(node: Map) -> Map | None:
        if node.output.dtype.bits != 8 or node.body.loops:
            return None
        body, origins = node.body, node.origins
        while (found := sole_source(body)) and found[0].value.size == node.output.size:
            load, source = found
            if load.index != node.axes and anchor_of(source.body) is not None:
                body = swapped(body, load, expr.load(load.value, source.axes))
                quantized = rewriter.store(source.axes, body, node.output.dtype, origins)
                view = Map(node.output, expr.load(quantized, load.index))
                rewriter.inline(view)
                return view
            if source.body.loops:
                break
            body, origins = swapped(body, load, source.inlined(load)), source.origins + origins
        return None

    return rewriter.replace_maps(moved)


def fuse_narrow_copies(graph: Graph) -> Graph:
    """Put each narrow copy right after its source, and have it compute the source afresh.

    The memory plan then holds for one kernel that stores both, which `paired_launches` makes.
    """
    weights = Uses(graph).weights
    copies: dict[Node, Map] = {}
    moved: set[Value] = set()
    for node in graph.nodes:
        if not isinstance(node, Map) or node.body.loops or node.output in weights:
            continue
        match [load for load in node.loads if load.value not in graph.constants]:
            case [load] if load.mask is TRUE and load.index == node.axes:
                source = graph.producers.get(load.value)
                is_free = source not in copies and load.value not in moved
                if isinstance(source, Map) and is_free and _is_narrower(node, source):
                    body = swapped(node.body, load, source.body)
                    copies[source] = replace(node, body=body, origins=source.origins + node.origins)
                    moved.add(node.output)
    stays = [node for node in graph.nodes if moved.isdisjoint(node.outputs)]
    return graph.with_nodes(x for node in stays for x in (node, copies.get(node)) if x is not None)


def paired_launches(nodes: Sequence[Compute]) -> Iterator[Launch]:
    """Yield the launches of these nodes. One that computes the node before it stores that too."""
    sources = {second: first for first, second in pairwise(nodes) if _computes_again(second, first)}
    sources = {copy: source for copy, source in sources.items() if source not in sources}
    covered = set(sources.values())
    for node in nodes:
        if (source := sources.get(node)) is not None:
            x, value = source.body, source.output
            kept = Kept(x, encoded(x, value.dtype), expr.load(value, source.axes))
            [launch] = launches(replace(node, body=swapped(node.body, x, kept)))
            yield replace(launch, node=node)
        elif node not in covered:
            yield from launches(node)


def _is_narrower(copy: Compute, source: Compute) -> bool:
    a, b = copy.output, source.output
    return a.shape == b.shape and b.dtype.is_float and 8 <= a.dtype.bits < b.dtype.bits


def _computes_again(node: Compute, source: Compute) -> bool:
    if not (isinstance(node, Map) and isinstance(source, Map)):
        return False
    x, reductions = source.body, reductions_in(node.body)
    is_norm = bool(reductions) and anchor_of(node.body) is None and x not in walk(*reductions)
    is_norm &= not x.loops and node.output.shape == source.output.shape
    is_scale = x.loops and anchor_of(node.body) is None and source.axes == node.axes[:-1]
    if not (is_norm or is_scale or _is_narrower(node, source)):
        return False
    on_top = walk(node.body, enter=lambda t: t is x or not isinstance(t, Reduction | Load))
    return x.reads_memory and x in on_top and source.output not in node.inputs
