"""The steps of the online softmax that both attention schedules share."""

from __future__ import annotations

import math
from collections.abc import Callable

from planish.backends.cpu.codegen import maths
from planish.backends.cpu.codegen.llvm import Block, Reg
from planish.backends.cpu.codegen.scope import Scope
from planish.ir import expr
from planish.ir.expr import Expr
from planish.ir.reductions import Attend, Zeroed
from planish.ir.scalar import Op


def rebased(b: Block, earlier: Reg, peak: Reg) -> tuple[Reg, Reg]:
    """Return what to subtract from scores under a new peak, and what to scale earlier sums by."""
    # While every score is -inf the weights are 0, not the NaN of -inf less -inf.
    shift = b.select(b.compare("oeq", peak, -math.inf), 0, peak)
    return shift, maths.softmax_weight(b, b.sub(earlier, shift))


def normaliser(scope: Scope, attend: Attend, total: Reg) -> Callable[[Block, Reg], Reg]:
    """Return what turns weighted sums into results, given the total of the weights."""
    b = scope.block
    # Nothing is normalised if there are no keys, or if all weights count as 0.
    keeps_nan = attend.zeroed is Zeroed.none
    is_sum = scope[expr.equal(attend.extent, 0)] if keeps_nan else b.compare("oeq", total, 0)
    is_zero = b.compare("uno" if attend.zeroed is Zeroed.every_nan else "false", total, 0)
    inverse = b.select(is_sum, 1.0, b.binary("fdiv", 1.0, total))
    return lambda block, sums: block.select(is_zero, 0, block.mul(sums, inverse))


def rises_with(score: Expr, dot: Expr) -> bool:
    """Tell whether a score never falls as its dot product rises, as with scales and masks."""
    match score:
        case expr.Select(condition=condition) if dot not in condition.variables:
            return all(rises_with(x, dot) for x in score.children[1:])
        case expr.Apply(op=Op.add | Op.sub, operands=(x, y)) if dot not in y.variables:
            return rises_with(x, dot)
        case expr.Apply(op=Op.add, operands=(x, y)) if dot not in x.variables:
            return rises_with(y, dot)
        case expr.Apply(op=Op.mul | Op.div, operands=(x, expr.Const(value=scale))):
            return bool(0 < scale < math.inf) and rises_with(x, dot)
        case expr.Cast(operand=x) if x.dtype.is_float and score.to.is_float:
            return rises_with(x, dot)
    return score is dot or dot not in score.variables
