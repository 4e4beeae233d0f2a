"""Fast paths for conversions to bfloat16, and to and from 8-bit quantised values.

The results are those of the portable expressions that they replace.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from planish.backends.gpu.terms import Argument, is_moderate, is_small
from planish.ir.dtypes import FLOAT8, DType
from planish.ir.expr import Apply, Bitcast, Cast, Const, Expr, cast
from planish.ir.scalar import Op
from planish.ir.terms import Term, Visit, rewrite, walk
from planish.numerics import narrow, ranges

if TYPE_CHECKING:
    from planish.backends.gpu.codegen.emitter import Emitter
    from planish.backends.gpu.codegen.writer import Tile

FLOAT8_NAMES = {
    DType.float8_e4m3fn: "e4nv",
    DType.float8_e5m2: "e5",
    DType.float8_e4m3fnuz: "e4b8",
    DType.float8_e5m2fnuz: "e5b16",
}
"""Triton's, after "float8" or "fp8"."""
_LARGEST = {DType.float8_e4m3fn: 448, DType.float8_e5m2: 57344}
"""Of the types that NVIDIA converts, which it does with saturation."""

_Conversion = Callable[[Expr, DType], Expr]


def fast_path(emitter: Emitter, x: Expr) -> Tile | None:
    """Return the value of `x`, if it is such a conversion."""
    let, target = emitter.writer.let, emitter.writer.job.target
    converts = target.float8 if target.runs_ptx else ()
    if isinstance(x, Bitcast):
        for dtype in converts:
            if (bits := _operand(x, narrow.from_bits, dtype)) is not None:
                text = "{}.to(tl.float8{}, bitcast=True).to(tl.float16).to(tl.float32)"
                return let(text, emitter.of(bits), FLOAT8_NAMES[dtype])
    if (bits := _encoded_again(x)) is not None:
        return emitter.of(bits)
    if target.has_tensor_cores and not target.interpreted and (y := _as_bfloat16(x)) is not None:
        return let("{}.to(tl.bfloat16).to(tl.uint16, bitcast=True)", emitter.of(y))
    if (parts := _rounded_to_integer(x)) is not None:
        clamped = _with_quotient(emitter, parts[0]).of(ranges.clamped(*parts))
        # A sum of this size has no bits for a fraction, and has a whole number in its lowest.
        return let("({} + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000", clamped)
    for dtype in converts:
        if (count := _saturated_to(dtype, x)) is not None:
            text = "{}.to(tl.float8{}).to(tl.uint8, bitcast=True)"
            return let(text, _with_quotient(emitter, count).of(count), FLOAT8_NAMES[dtype])
    return None


def _as_bfloat16(x: Term) -> Expr | None:
    """If `x` is the bits of a bfloat16, return the float32 that was rounded to it."""
    if isinstance(x, Cast) and x.to is DType.uint16:
        return _operand(x, narrow.to_bits, DType.bfloat16)
    return None


def without_bfloat16(x: Expr) -> Expr:
    """Leave out the arithmetic on bits that converts bfloat16. The result is only for analysis."""

    def rule(term: Term, visit: Visit) -> Any:
        if (value := _as_bfloat16(term)) is not None:
            return visit(value)
        bits = (
            _operand(term, narrow.from_bits, DType.bfloat16) if isinstance(term, Bitcast) else None
        )
        return None if bits is None else cast(visit(bits), DType.float32)

    return rewrite(x, rule)


def before_quantizing(x: Expr) -> Expr | None:
    """If `x` is a code, return the quotient or other float that was rounded to it."""
    if (parts := _rounded_to_integer(x)) is not None:
        return _unrounded(parts[0])
    if (bits := _encoded_again(x)) is not None:
        return before_quantizing(bits)
    for dtype in _LARGEST:
        if (count := _saturated_to(dtype, x)) is not None:
            return _unrounded(count)
    match x:
        case Cast(operand=code) | Apply(op=Op.xor | Op.add, operands=(code, Const() | Argument())):
            return before_quantizing(code) if code.dtype.is_integer else None
    return None


def _unrounded(count: Expr) -> Expr:
    """Look through a float8's zero point, and the rounding of a quotient to float16."""
    match count:
        case Apply(op=Op.add, operands=(inner, Const(value=0))):
            count = inner
    return count.operand if isinstance(count, Cast) and count.to is DType.float16 else count


def _with_quotient(emitter: Emitter, count: Expr) -> Emitter:
    """Divide by a scale through its reciprocal. One correction makes that correctly rounded."""
    let, quotient = emitter.writer.let, _unrounded(count)
    match quotient:
        case Apply(op=Op.div, operands=(dividend, divisor)) if is_moderate(divisor):
            x, scale = emitter.of(dividend), emitter.of(divisor)
        case _:
            return emitter
    reciprocal = let("tl.div_rn(1.0, {})", scale)
    guess = let("{} * {}", x, reciprocal)
    if emitter.writer.hides_last_bits:
        return emitter.given(quotient, guess)
    if emitter.writer.job.target.interpreted:  # Its fused multiply-add rounds twice.
        return emitter.given(quotient, let("tl.div_rn({}, {})", x, scale))
    excess = let("tl.fma({}, {}, {} * -1.0)", guess, scale, x)
    exact = let("tl.fma({}, {} * -1.0, {})", excess, reciprocal, guess)
    return emitter.given(quotient, let("tl.where({0} == {0}, {0}, {1})", exact, guess))


def _rounded_to_integer(x: Expr) -> tuple[Expr, Expr, Expr] | None:
    """If `x` is the int32 nearest to a float32 between two small bounds, return the three."""
    match x:
        case Cast(to=DType.int32, operand=Apply(op=Op.rint, dtype=DType.float32, operands=(y,))):
            parts = ranges.unclamped(y)
            return parts if parts is not None and all(map(is_small, parts[1:])) else None
    return None


def _saturated_to(dtype: DType, x: Expr) -> Expr | None:
    """If `x` is the bits of a float8, return the float32 that was clamped to make it."""
    match _operand(x, narrow.to_bits, dtype) if x.dtype is DType.uint8 else None:
        case Apply(
            op=Op.min,
            operands=(Apply(op=Op.max, operands=(count, Const() as least)), Const() as most),
        ) if -least.value == most.value == _LARGEST[dtype]:
            return count
    return None


def _encoded_again(x: Expr) -> Expr | None:
    """A float8 that is stored has been rounded before, and so its bits are at hand."""
    for dtype in FLOAT8 if isinstance(x, Cast) and x.to is DType.uint8 else ():
        value = _operand(x, narrow.to_bits, dtype)
        if value is not None and (bits := _operand(value, narrow.from_bits, dtype)) is not None:
            return bits
    return None


def _operand(x: Expr, conversion: _Conversion, dtype: DType) -> Expr | None:
    """Return what `x` is the conversion of."""
    found = x
    blank, path = _path(conversion, dtype)
    for place in path:
        if place >= len(found.children) or not isinstance(found := found.children[place], Expr):
            return None
    return found if found.dtype is blank.dtype and conversion(found, dtype) is x else None


@cache
def _path(conversion: _Conversion, dtype: DType) -> tuple[Expr, list[int]]:
    """Return an operand of a conversion, and which children lead down to it."""
    blank = Argument(
        0, DType.float32 if conversion is narrow.to_bits else narrow.storage(dtype), False
    )
    term: Term = conversion(blank, dtype)
    path = []
    while term is not blank:
        path.append(next(n for n, child in enumerate(term.children) if blank in walk(child)))
        term = term.children[path[-1]]
    return blank, path
