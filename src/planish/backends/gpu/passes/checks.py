"""Checks the indices of a model's writes in one first kernel, if the inputs alone decide them.

A call waits for the last kernel that can fail. Each layer writes to a static KV cache, so the host
would otherwise wait for nearly the whole model.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from planish.ir import dims, expr
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Check, Expr, Fault, Value, loads_in
from planish.ir.graph import Compute, Graph, Map, Node, Scatter
from planish.ir.reductions import Reduce, anchor_of
from planish.ir.scalar import Op
from planish.ir.terms import Term, Visit, rewrite
from planish.rewrite.analysis import has_checks
from planish.rewrite.driver import whole_program
from planish.rewrite.uses import Uses

_MOST_INDICES = 1 << 12
"""One program checks them all."""


@whole_program
def check_writes_first(graph: Graph) -> Graph:
    """A write keeps its mask, so that it is harmless when the check has failed."""
    nodes = [node for node in graph.nodes if isinstance(node, Compute)]
    if len(nodes) < len(graph.nodes):
        return graph
    known = {*graph.inputs, *Uses(graph).weights}
    early: list[Node] = []
    late: list[Node] = []
    conditions: dict[Expr, Scatter] = {}
    is_late = False
    for node in nodes:
        if node.output in known or (_computes_indices(node) and known.issuperset(node.inputs)):
            known.add(node.output)
            early.append(node)
        elif isinstance(node, Scatter) and is_late:
            late.append(_unchecked(node, known, conditions))
        else:
            is_late = is_late or anchor_of(node.body) is not None
            late.append(node)
    if not conditions:
        return graph
    flag, writes = Value(DType.bool, ()), [*conditions.values()]
    body = expr.check(expr.all_of([*conditions]), TRUE, Fault.index_out_of_range)
    check = Map(flag, body, origins=tuple(dict.fromkeys(x for n in writes for x in n.origins)))
    # Something must read the flag, or its kernel would be dropped.
    at = [node.outputs for node in late].index(writes[0].outputs)
    first = cast(Scatter, late[at])
    late[at] = replace(first, mask=first.mask & expr.load(flag, ()))
    return graph.with_nodes([*early, check, *late])


def _computes_indices(node: Node) -> bool:
    return isinstance(node, Map) and not node.output.dtype.is_float and not node.body.loops


def _unchecked(write: Scatter, known: set[Value], conditions: dict[Expr, Scatter]) -> Scatter:
    """Move to `conditions` what the mask checks of known values."""
    is_empty = expr.equal(dims.extent_of(write.over), 0)

    def rule(term: Term, visit: Visit) -> Any:
        if not (isinstance(term, Check) and term.fault is Fault.index_out_of_range):
            return None
        ok, indices = term.ok, tuple(i for i in write.over if i in term.ok.variables)
        is_known = known.issuperset(load.value for load in loads_in(ok)) and not has_checks(ok)
        is_known = is_known and len(indices) == len(dims.indices_in(ok.variables))
        if not is_known or not dims.at_most(dims.extent_of(indices), _MOST_INDICES):
            return None
        conditions.setdefault(is_empty | (Reduce(Op.min, indices, ok) if indices else ok), write)
        return visit(term.result)

    return replace(write, mask=rewrite(write.mask, rule))
