"""Prints a graph as text, for `planish inspect --ir`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

from planish.ir import dims
from planish.ir.dims import Index
from planish.ir.expr import (
    TRUE,
    Apply,
    Bitcast,
    Cast,
    Check,
    Computed,
    Const,
    Expr,
    Load,
    Position,
    Select,
    Value,
)
from planish.ir.forms import Boxed
from planish.ir.graph import Compute, Graph, Map, Node, Segment
from planish.ir.reductions import Attend, Dot, Reduce, Reduction, Tf32Dot
from planish.ir.scalar import Op
from planish.ir.terms import walk

_INFIX = {
    Op.add: "+",
    Op.sub: "-",
    Op.mul: "*",
    Op.div: "/",
    Op.and_: "&",
    Op.or_: "|",
    Op.eq: "==",
    Op.lt: "<",
    Op.le: "<=",
}


def format_graph(graph: Graph) -> str:
    return "\n".join(_Printer().graph(graph))


def format_term(term: Any) -> str:
    return _Printer().show(term)


class _Printer:
    def __init__(self) -> None:
        self.values: dict[Value, str] = {}
        self.local: dict[Any, str] = {}
        """Within one node: the names of bound indices and of expressions that are used twice."""

    def name(self, value: Value) -> str:
        return self.values.setdefault(value, f"%{len(self.values)}")

    def declare(self, value: Value) -> str:
        if isinstance(value, Boxed):
            return f"{self.name(value)}: {value.form}"
        return f"{self.name(value)}: {value.dtype}[{self.join(value.shape)}]"

    def join(self, items: Iterable[Any]) -> str:
        return ", ".join(map(self.show, items))

    def graph(self, graph: Graph) -> Iterator[str]:
        used = {value for node in graph.nodes for value in node.inputs} | set(graph.outputs)
        for value in graph.inputs:
            yield f"input {self.declare(value)}  # {value.name!r}"
        for value in graph.constants:
            if value in used:
                yield f"constant {self.declare(value)}  # {value.name!r}"
        for requirement in graph.requirements:
            yield f"require {self.show(requirement.condition)}"
        for node in graph.nodes:
            yield from self.node(node)
        yield f"return {self.join(graph.outputs)}"

    def node(self, node: Node) -> Iterator[str]:
        if isinstance(node, Segment):
            self.local = {}
            kind = "prepare" if node.prepares else "segment"
            yield f"{kind}, with an arena of {self.show(node.arena_bytes)} bytes:"
            for old, new in (pair for state in node.states for pair in state.pairs):
                yield f"  state {self.name(old)} -> {self.name(new)}"
            for group in node.interleaved:
                yield f"  interleave {self.join([node.nodes[n].output for n in group])}"
            yield from (f"  {line}" for step in node.nodes for line in self.node(step))
            return
        self.local = {}
        shared = list(self.shared(node)) if isinstance(node, Compute) else []
        parts = {f.name: getattr(node, f.name) for f in fields(node)}
        nested = {name: part for name, part in parts.items() if isinstance(part, Graph)}
        arguments = ", ".join(
            f"{name}={self.show(part)}"
            for name, part in parts.items()
            if name not in ("origins", "output", *nested)
        )
        call = f"{type(node).__name__.lower()}({arguments})"
        results = ", ".join(map(self.declare, node.outputs))
        yield f"{results} = " * bool(results) + (
            self.show(node.body) if isinstance(node, Map) else call
        )
        yield from shared
        for name, graph in nested.items():
            yield f"  {name}:"
            yield from (f"    {line}" for line in self.graph(graph))

    def shared(self, node: Compute) -> Iterator[str]:
        terms = list(walk(*node.terms))
        bound = [index for term in terms if isinstance(term, Reduction) for index in term.over]
        self.local = {index: f"k{number}" for number, index in enumerate(dict.fromkeys(bound))}
        uses = Counter(child for term in terms for child in term.children)
        named = [
            term
            for term in terms
            if uses[term] > 1 and isinstance(term, Expr) and not isinstance(term, Const | Position)
        ]
        self.local |= {term: f"t{number}" for number, term in enumerate(named)}
        for term in named:
            yield f"    where {self.local[term]} = {self.spell(term)}"

    def show(self, item: Any) -> str:
        if isinstance(item, tuple):
            return f"({self.join(item)})"
        if isinstance(item, Value):
            return self.name(item)
        if isinstance(item, Expr | dims.Symbolic):
            return self.local.get(item) or self.spell(item)
        return str(item)

    def loop(self, over: Iterable[Index]) -> str:
        return ", ".join(f"{self.show(index)} < {self.show(index.extent)}" for index in over)

    def spell(self, term: Any) -> str:
        parts = [self.show(child) for child in term.children]
        arguments = ", ".join(parts)
        match term:
            case dims.Sum():
                products = [
                    "*".join([*map(self.show, atoms), *[str(scale)] * (scale != 1 or not atoms)])
                    for atoms, scale in term.terms
                ]
                return " + ".join(products).replace("+ -", "- ")
            case dims.Binary():
                return term.template.format(*(f"({p})" if " + " in p else p for p in parts))
            case Position() | Computed():
                return parts[0]
            case Const():
                return str(term.array)
            case Load():
                mask = "" if term.mask is TRUE else f" if {parts[-1]}"
                return f"{self.name(term.value)}[{', '.join(parts[:-1])}{mask}]"
            case Apply() if term.op in _INFIX:
                return f"({parts[0]} {_INFIX[term.op]} {parts[1]})"
            case Apply():
                return f"{term.op.rstrip('_')}({arguments})"
            case Cast():
                return f"{term.to}({arguments})"
            case Select() | Check() | Bitcast():
                return f"{type(term).__name__.lower()}({arguments})"
            case Reduce():
                return f"reduce_{term.op}({arguments} for {self.loop(term.over)})"
            case Dot() | Attend():
                name = {Attend: "attend", Tf32Dot: "dot_tf32"}.get(type(term), "dot")
                # A back end's own kind of dot may have more operands.
                count = 2 if isinstance(term, Attend) else len(parts)
                bounds = " from {} until {}".format(*parts[count:]) if parts[count:] else ""
                return f"{name}({', '.join(parts[:count])} for {self.loop(term.over)}{bounds})"
        return str(term)
