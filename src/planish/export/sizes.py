"""Evaluates sizes, and conditions on them, in a driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from planish.backends.cpu.codegen.entry import SizeScope
from planish.backends.cpu.codegen.llvm import Block, Reg
from planish.backends.cpu.codegen.scope import Frame
from planish.export.abi import Result
from planish.export.module import NULL, Function, literal
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.expr import Check, Expr, Value
from planish.ir.graph import Requirement
from planish.ir.printer import format_term
from planish.ir.terms import Term, substitute, variables_of


def describe(condition: Expr, inputs: Sequence[Value]) -> str:
    """Return a condition with each size named after the first input that has it."""
    names = {
        size: Symbol(f"{value.name}.shape[{axis}]", size.signed)
        for value in reversed(inputs)
        for axis, size in enumerate(value.shape)
        if isinstance(size, Symbol)
    }
    return format_term(substitute(condition, names))


class _Scope(SizeScope):
    """A check has no launch to report to here. A condition does not hold if one fails."""

    def __init__(self, block: Block) -> None:
        super().__init__(Frame(NULL, NULL, 2), block)
        self.checks: list[Reg] = []

    def _compute(self, term: Term) -> Reg:
        if not isinstance(term, Check):
            return super()._compute(term)
        self.checks.append(self[term.ok])
        return self[term.result]


class Sizes(dict[Symbol, Reg]):
    """The symbols that are bound at one place in a driver."""

    def _scope(self, b: Block, term: Any) -> _Scope:
        scope = _Scope(b)
        for symbol in variables_of(term):
            scope.bind(symbol, self[symbol])
        return scope

    def of(self, b: Block, dim: Dim) -> Reg:
        return self._scope(b, dim)[dim]

    def holds(self, b: Block, condition: Expr) -> Reg:
        scope = self._scope(b, condition)
        result = scope[condition]
        for check in scope.checks:
            result = b.binary("and", result, check)
        return result

    def check(
        self, f: Function, b: Block, requirements: Sequence[Requirement]
    ) -> list[Requirement]:
        """Fail for the first that does not hold; return those whose sizes are not yet known."""
        undecided = []
        for requirement in requirements:
            if not requirement.condition.variables <= self.keys():
                undecided.append(requirement)
                continue
            fails = b.compare("eq", self.holds(b, requirement.condition), 0)
            with b.when(fails, is_rare=True) as failing:
                shown: list[Reg] = []
                places = [self._shown(failing, item, shown) for item in requirement.shown]
                message = literal(requirement.message).format(*places)
                f.fail_if(failing, fails, Result.invalid_input, message, *shown)
        return undecided

    def _shown(self, b: Block, item: Dim | Shape, shown: list[Reg]) -> str:
        """Return an item's part of a format for printf, and add its arguments to `shown`."""
        if isinstance(item, tuple):
            return f"[{', '.join(self._shown(b, dim, shown) for dim in item)}]"
        if isinstance(item, int) or not variables_of(item) <= self.keys():
            return literal(str(item))
        shown.append(self.of(b, item))
        return "%lld"
