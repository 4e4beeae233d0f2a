"""Checks that a graph is well formed: its types, shapes and scopes, and its index bounds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from typing import Any

from planish.ir import dims, scalar
from planish.ir.bounds import Bounds
from planish.ir.control import If, Loop
from planish.ir.dims import Symbol
from planish.ir.dtypes import DType
from planish.ir.expr import FALSE, Apply, Bitcast, Check, Load, Select, Value
from planish.ir.forms import Boxed, form_of
from planish.ir.graph import (
    Compute,
    Graph,
    Iterate,
    Node,
    ReadSizes,
    Scan,
    Scatter,
    Segment,
    Sort,
    Suppress,
)
from planish.ir.printer import format_graph
from planish.ir.reductions import Attend, Dot, Reduction, reductions_in
from planish.ir.scalar import Op
from planish.ir.terms import Term, variables_of, walk

_BITWISE = (Op.and_, Op.or_, Op.xor, Op.not_, Op.shl, Op.shr)


class InvalidGraphError(AssertionError):
    """A bug in planish: a builder or a pass has made a graph that has no meaning."""


class Verifier:
    """Checks the graphs that passes make of one `original`. It visits a node or a term once."""

    def __init__(self, original: Graph) -> None:
        self._original = original
        self._bounds = Bounds(original)
        self._checked: set[Node | Term] = set()

    def check(self, graph: Graph, maker: str) -> None:
        """Raise InvalidGraphError, which names the pass that made the graph."""
        try:
            for side in ("inputs", "outputs"):
                now, before = ([*map(form_of, getattr(x, side))] for x in (graph, self._original))
                _require(now == before, f"the graph's {side} have changed their types or shapes")
            self._graph(graph, set(graph.constants))
        except InvalidGraphError as error:
            raise InvalidGraphError(f"{maker} made an invalid graph: {error}") from None

    def _graph(self, graph: Graph, outer: Set[Any]) -> None:
        """A scope holds the values that are defined and the symbols that are bound."""
        scope = {*outer, *graph.inputs, *_symbols_bound_by(graph.inputs)}
        for node in graph.nodes:
            try:
                self._node(node, scope)
            except InvalidGraphError as error:
                if isinstance(node, Compute):
                    text = format_graph(Graph(node.inputs, (node,), node.outputs))
                    raise InvalidGraphError(f"{error}, in\n{text}") from None
                raise
            scope.update(node.outputs)
        _require(scope.issuperset(graph.outputs), "an output is never computed")

    def _node(self, node: Node, scope: set[Any]) -> None:
        _require(_is_in_place(node) or scope.isdisjoint(node.outputs), "a value is computed twice")
        match node:
            case Compute():
                _require(node.symbols <= scope, "a size is used before it is bound")
                if node not in self._checked:
                    self._compute(node)
                    self._checked.add(node)
            case Segment():
                _require(scope.isdisjoint(x.output for x in node.nodes), "an input is overwritten")
                self._graph(Graph((), node.nodes, node.results), scope)
            case ReadSizes():
                _require(node.source.dtype is DType.int64, "sizes are not int64")
                scope.update(node.symbols)
            case If():
                _require(node.condition.variables <= scope, "a condition has an unbound size")
                for branch in node.graphs:
                    self._graph(branch, scope)
                    if all(x.condition is not FALSE for x in branch.requirements):
                        _require_alike(branch.outputs, node.results, "a branch's outputs")
            case Loop():
                self._graph(node.body, scope | {node.index})
                count, outputs = len(node.initial), node.body.outputs
                _require(len(outputs) == len(node.results) + node.stops, "a loop lacks an output")
                for carried in (node.initial, outputs[:count], node.results[:count]):
                    _require_alike(carried, node.body.inputs, "a loop's carried values")
        _require(scope.issuperset(node.inputs), "a value is read before it is computed")
        if not isinstance(node, Compute | Segment):
            scope.update(_symbols_bound_by(node.outputs))

    def _compute(self, node: Compute) -> None:
        output = node.output
        stored = DType.int64 if isinstance(node, Sort) else node.body.dtype
        _require(stored is output.dtype.compute, f"{stored} is stored as {output.dtype}")
        own = node.loops[:1] if isinstance(node, Suppress | Iterate) else []
        _require_bound([node.body], [*node.axes, *own])
        if isinstance(node, Scan | Sort):
            _require(0 <= node.axis < len(output.shape), f"there is no axis {node.axis}")
        if isinstance(node, Scatter):
            _require_bound(node.terms[1:], node.over)
            _require(node.update.dtype is stored, f"{node.update.dtype} updates {stored}")
            _require_types(Load(output, node.target, node.mask))
        for term in [*walk(*node.terms, enter=lambda term: term not in self._checked)]:
            _require_types(term)
            self._checked.add(term)
        fault = self._bounds.fault_in(node)
        _require(fault is None, str(fault))


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise InvalidGraphError(fault)


def _is_in_place(node: Node) -> bool:
    return isinstance(node, Scatter) and node.in_place


def _symbols_bound_by(values: Iterable[Value]) -> set[Symbol]:
    return {size for value in values for size in value.shape if isinstance(size, Symbol)}


def _require_bound(terms: Sequence[Any], loops: Sequence[dims.Dim]) -> None:
    """An index knows its extent, so this also holds a body to the shape of its output."""
    free = set(dims.indices_in(variables_of(*terms))).difference(loops)
    _require(not free, f"no loop runs over {sorted(map(str, free))}")


def _require_alike(values: Sequence[Value], wanted: Sequence[Value], what: str) -> None:
    _require(len(values) == len(wanted), f"{what} are {len(values)}, not {len(wanted)}")
    for a, b in zip(values, wanted, strict=True):
        is_boxed = isinstance(a, Boxed) or isinstance(b, Boxed)
        is_alike = a.dtype is b.dtype and (is_boxed or len(a.shape) == len(b.shape))
        _require(is_alike, f"{what} differ in type or rank")


def _require_types(term: Term) -> None:
    match term:
        case Load(value=value):
            _require(not isinstance(value, Boxed), "a kernel reads a container")
            _require(len(term.index) == len(value.shape), "an index has the wrong rank")
            _require(term.mask.dtype is DType.bool, "a mask is not boolean")
        case Apply(op=op, operands=[first, *_]):
            _require(all(x.dtype is first.dtype for x in term.operands), f"{op} of mixed types")
            unfit = _BITWISE if first.dtype.is_float else scalar.TRANSCENDENTALS
            _require(op not in unfit, f"{op} of {first.dtype}")
        case Select():
            _require(term.condition.dtype is DType.bool, "a condition is not boolean")
            _require(term.then.dtype is term.otherwise.dtype, "a select of mixed types")
        case Check():
            _require(term.ok.dtype is DType.bool, "a check is not boolean")
        case Bitcast():
            _require(term.dtype.bits == term.operand.dtype.bits, "a bitcast changes the width")
        case Dot():
            _require(term.left.dtype is term.right.dtype, "a dot of mixed types")
        case Attend():
            dots = [x for x in reductions_in(term.score) if isinstance(x, Dot)]
            _require(len(term.over) == len(dots) == 1, "attention needs one key index and one dot")
    if isinstance(term, Reduction):
        _require(len(set(term.over)) == len(term.over) > 0, "a reduction's indices are not a set")
