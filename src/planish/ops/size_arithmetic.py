"""Turns the arithmetic that exporters do on sizes into dims, so that none is left to run time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Cast, Const, Expr, Position
from planish.ir.scalar import Op
from planish.ir.terms import Term, Visit, rewrite, walk, with_children

Presume = Callable[[Dim], bool]
"""Tells whether a dim may be taken not to be negative."""

_EXACT_IN_FLOAT32 = 1 << 24
_FINEST_FRACTION = 1 << 8
_MOST_TERMS = 100
_LONGEST_AXIS = 1 << 30


def as_size(x: Expr) -> Dim | None:
    """See through the casts that exporters put on sizes. `simplified` has made those fit."""
    while isinstance(x, Cast) and x.to in (DType.int32, DType.int64):
        x = x.operand
    return expr.as_dim(expr.cast(x, DType.int64)) if x.dtype.is_integer else None


def is_unwieldy(x: Expr) -> bool:
    """Tell whether an expression is too large to fold: a chain can grow one without bound."""
    return sum(map(_weight, walk(x))) > _MOST_TERMS


def _weight(term: Term) -> int:
    return sum(len(atoms) for atoms, _ in term.terms) if isinstance(term, dims.Sum) else 1


def simplified(x: Expr, presume: Presume) -> Expr:
    """Return an expression of sizes with its divisions, roundings and sign tests done on dims."""

    def rule(term: Term, visit: Visit) -> Any:
        if not isinstance(term, Expr) or isinstance(term, Position):
            return term
        term = with_children(term, map(visit, term.children))
        term = _widened(term)
        if isinstance(term, Cast) and term.to is DType.int32:
            term = expr.cast(_wrapped(settled(term.operand), presume), DType.int32)
        return settled(term)

    def settled(term: Expr) -> Expr:
        if isinstance(term, Apply) and len(term.operands) == 2:
            a, b = map(expr.as_dim, term.operands)
            if a is not None and b is not None:
                return _binary(term, a, b, presume)
        if isinstance(term, Cast) and term.to is DType.int64 and term.operand.dtype.is_float:
            whole = _truncated(term.operand, presume)
            return term if whole is None else expr.position(whole)
        return term

    return rewrite(x, rule)


def _widened(x: Expr) -> Expr:
    """Do in int64 what a model does to sizes in int32, for only those are dims."""
    if isinstance(x, Cast) and x.to is DType.int32 and x.operand.dtype.is_float:
        return expr.cast(expr.cast(x.operand, DType.int64), x.to)
    if isinstance(x, Cast) and x.operand.dtype is DType.int32:
        size = as_size(x.operand)
        return x if size is None else expr.cast(expr.position(size), x.to)
    if isinstance(x, Apply) and x.operands[0].dtype is DType.int32 and x.op is not Op.shl:
        sizes = [expr.position(size) for each in x.operands if (size := as_size(each)) is not None]
        if len(sizes) == len(x.operands):
            return expr.cast(expr.apply(x.op, *sizes), x.dtype)
    return x


def _wrapped(x: Expr, presume: Presume) -> Expr:
    """Return what a size becomes as an int32."""
    size, (low, high) = expr.as_dim(x), DType.int32.limits
    if size is None or isinstance(size, int):
        return x
    reach = sum(
        abs(dims.estimate(dims.product(atoms), _LONGEST_AXIS) * scale)
        for atoms, scale in dims.terms_of(size)
    )
    if reach <= high or (presume(high - size) and presume(size - low)):
        return x
    return expr.position(dims.mod(size - low, 1 << 32) + low)


def _binary(term: Apply, a: Dim, b: Dim, presume: Presume) -> Expr:
    if term.op in (Op.div, Op.rem) and (quotient := _quotient(a, b, presume)) is not None:
        rest = -dims.mod(-a, b) if dims.at_most(a, 0) else dims.mod(a, b)
        return expr.position(quotient if term.op is Op.div else rest)
    asks_if_negative = (term.op is Op.lt and b == 0) or (term.op is Op.eq and b == -1)
    if asks_if_negative and not dims.at_most(a, 0) and presume(a):
        return expr.FALSE
    return term


def _quotient(a: Dim, b: Dim, presume: Presume) -> Dim | None:
    """Divide, rounding towards zero."""
    if not presume(b):
        return None
    if dims.at_most(a, 0):
        return -dims.floordiv(-a, b)
    return dims.floordiv(a, b) if presume(a) else None


def _truncated(x: Expr, presume: Presume) -> Dim | None:
    """A quotient of floats that are exact never rounds across a whole number."""
    rounding, top, bottom = Op.trunc, x, expr.as_expr(1, x.dtype)
    if isinstance(top, Apply) and top.op in (Op.floor, Op.ceil, Op.trunc):
        rounding, top = top.op, top.operands[0]
    shift = 0
    match top:
        case Apply(op=Op.add | Op.sub as op, operands=(Apply(op=Op.div) as ratio, Const(value=n))):
            if float(n).is_integer():
                top, shift = ratio, int(n if op is Op.add else -n)
    if isinstance(top, Apply) and top.op is Op.div:
        top, bottom = top.operands
    dividend, divisor = _fraction(top, presume), _fraction(bottom, presume)
    if dividend is None or divisor is None:
        return None
    a, b = dividend[0] * divisor[1], divisor[0] * dividend[1]
    # A shifted quotient is rounded twice, so it needs two bits to spare.
    exact = (4 * a, 4 * (a + shift * b)) if shift else (a,)
    if not (all(_is_exact(whole, presume) for whole in exact) and presume(b - 1)):
        return None
    a += shift * b
    if rounding is Op.trunc:
        return _quotient(a, b, presume)
    return dims.floordiv(a, b) if rounding is Op.floor else dims.ceildiv(a, b)


def _fraction(x: Expr, presume: Presume) -> tuple[Dim, int] | None:
    """Return the numerator and the denominator of a float that nothing has rounded."""
    result: tuple[Dim, int] | None = None
    if isinstance(x, Const) and float(x.value * _FINEST_FRACTION).is_integer():
        result = x.value.as_integer_ratio()
    elif isinstance(x, Cast) and x.to is x.dtype and isinstance(x.operand, Position):
        result = x.operand.dim, 1
    elif isinstance(x, Apply) and x.op in (Op.floor, Op.ceil, Op.trunc):
        whole = _truncated(x, presume)
        result = None if whole is None else (whole, 1)
    elif isinstance(x, Apply) and x.op in (Op.add, Op.sub, Op.mul):
        left, right = (_fraction(operand, presume) for operand in x.operands)
        if left is not None and right is not None:
            (a, m), (b, n) = left, right
            result = {Op.add: a * n + b * m, Op.sub: a * n - b * m, Op.mul: a * b}[x.op], m * n
    return result if result is not None and _is_exact(result[0], presume) else None


def _is_exact(whole: Dim, presume: Presume) -> bool:
    return presume(_EXACT_IN_FLOAT32 - 1 - whole) and presume(_EXACT_IN_FLOAT32 - 1 + whole)
