"""Stores 16-bit and 8-bit float activations as float32, which is what the CPU computes in."""

from __future__ import annotations

from dataclasses import replace

from planish.ir import expr
from planish.ir.dtypes import FLOAT8, DType
from planish.ir.expr import Load
from planish.ir.graph import Compute, Graph, Map
from planish.rewrite.rewriter import Rewriter


def widen_activations(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)

    def widened(node: Compute) -> Compute | None:
        output = node.output
        is_float8 = isinstance(node, Map) and output.dtype in FLOAT8
        is_narrow = is_float8 or output.dtype in (DType.float16, DType.bfloat16)
        if not is_narrow or output in rewriter.pinned or output in rewriter.weights:
            return None
        wide = replace(output, dtype=DType.float32)
        rewriter.redirect(output, lambda load: Load(wide, load.index, load.mask))
        body = expr.cast(node.body, output.dtype) if is_float8 else node.body
        return replace(node, output=wide, body=body)

    return rewriter.replace_nodes(Compute, widened)
