"""Stores narrow float activations as float32, unless a matmul unit reads them as they are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from planish.executable.cpu.matmul_units import FMA
from planish.executable.cpu.target import Target
from planish.ir import dims, expr
from planish.ir.dtypes import FLOAT8, DType
from planish.ir.expr import Load, Value
from planish.ir.graph import Compute, Graph, Map
from planish.ir.reductions import Attend, anchor_of
from planish.rewrite.rewriter import Rewriter


def widen_activations(graph: Graph, target: Target) -> Graph:
    rewriter = Rewriter(graph)
    kept = {*rewriter.pinned, *rewriter.weights, *_operands_of_units(graph, target)}

    def widened(node: Compute) -> Compute | None:
        output = node.output
        is_float8 = isinstance(node, Map) and output.dtype in FLOAT8
        is_narrow = is_float8 or output.dtype in (DType.float16, DType.bfloat16)
        if not is_narrow or output in kept:
            return None
        wide = replace(output, dtype=DType.float32)
        rewriter.redirect(output, lambda load: Load(wide, load.index, load.mask))
        body = expr.cast(node.body, output.dtype) if is_float8 else node.body
        return replace(node, output=wide, body=body)

    return rewriter.replace_nodes(Compute, widened)


def _operands_of_units(graph: Graph, target: Target) -> Iterator[Value]:
    for node in (node for node in graph.nodes if isinstance(node, Map)):
        anchor = anchor_of(node.body)
        if anchor is None or target.unit_for(anchor.precision) == FMA:
            continue
        operands = anchor.children
        if isinstance(anchor, Attend):
            operands = (*anchor.product.children, anchor.value)
        elif (
            not isinstance(anchor.right, Load)
            or not anchor.roles(dims.indices_in(node.axes)).columns
        ):
            continue
        yield from (
            x.value for x in operands if isinstance(x, Load) and x.value.dtype is anchor.precision
        )
