"""Matches patterns across nodes, by looking through a load at the expression that was stored."""

from __future__ import annotations

from planish.ir.expr import TRUE, Apply, Cast, Const, Expr, Load
from planish.ir.graph import Map
from planish.ir.scalar import Op
from planish.rewrite.uses import Uses

_LEAST_SCALE = 1e-2


class Matcher(Uses):
    def behind(self, x: Expr) -> Expr:
        """Return the expression that a load stands for; anything else is returned as it is."""
        if isinstance(x, Load) and x.mask is TRUE:
            producer = self.graph.producers.get(x.value)
            if isinstance(producer, Map):
                return producer.inlined(x)
        return x

    def definition(self, x: Expr) -> Expr:
        """Look through loads, and through casts between float types."""
        while True:
            is_rounding = isinstance(x, Cast) and x.operand.dtype.is_float and x.to.bits >= 16
            inner = x.children[0] if is_rounding and x.dtype.is_float else self.behind(x)
            if inner is x:
                return x
            x = inner

    def operands(self, x: Expr, op: Op) -> tuple[Expr, ...] | None:
        """Return the operands if `x` is defined by this operation."""
        x = self.definition(x)
        return x.operands if isinstance(x, Apply) and x.op is op else None

    def without_scale(self, x: Expr) -> tuple[Expr, float]:
        """Exporters scale query and key. Return what either was before, and the scale."""
        match self.behind(x):
            case Apply(op=Op.mul, operands=(Load() as bare, Const(value=scale))):
                return (bare, scale) if _LEAST_SCALE <= scale <= 1 else (x, 1.0)
        return x, 1.0
