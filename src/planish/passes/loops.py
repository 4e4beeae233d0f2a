"""Makes one map of a loop whose trips do not depend on each other.

skl2onnx spells the distances to a model's neighbours as such a Scan, with a trip for each.
"""

from __future__ import annotations

from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.control import Loop
from planish.ir.expr import Expr, Load
from planish.ir.forms import Boxed
from planish.ir.graph import Graph, Map
from planish.ir.reductions import anchor_of
from planish.ir.terms import substitute, variables_of
from planish.rewrite.rewriter import Rewriter, load_from, replace_loads


def vectorize_loops(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)

    def vectorized(loop: Loop) -> Map | None:
        if (node := _only_map(loop)) is None:
            return None
        *carried, stack = loop.results
        initial = dict(zip(loop.body.inputs, loop.initial, strict=True))
        for result, value in zip(carried, loop.initial, strict=True):
            copy = Map(result, expr.load(value, dims.axes(value.shape)), origins=loop.origins)
            rewriter.nodes.append(copy)

        def from_outside(load: Load) -> Expr | None:
            return load_from(initial[load.value], load) if load.value in initial else None

        places = dict(zip((loop.index, *node.axes), dims.axes(stack.shape), strict=True))
        places.pop(0, None)
        body = substitute(replace_loads(node, from_outside).body, places)
        return replace(node, output=stack, body=body)

    return rewriter.replace_nodes(Loop, vectorized)


def _only_map(loop: Loop) -> Map | None:
    """Return the body's one kernel, if its result is stacked and nothing that is carried changes.

    A second kernel would need memory for every trip's temporary.
    """
    body = loop.body
    if loop.stops or body.requirements or len(body.nodes) != 1:
        return None
    [node] = body.nodes
    if not isinstance(node, Map) or body.outputs != (*body.inputs, node.output):
        return None
    shapes = [*(x.shape for x in loop.initial), (dims.maximum(loop.limit, 0), *node.output.shape)]
    is_plain = not any(isinstance(x, Boxed) or x.dtype.numpy.hasobject for x in loop.results)
    is_steady = loop.index not in variables_of(*(index.extent for index in node.loops))
    is_alike = shapes == [x.shape for x in loop.results]
    return node if is_plain and is_steady and is_alike and anchor_of(node.body) is None else None
