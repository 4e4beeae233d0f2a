"""Translates scalar operations to Triton, keeping NumPy's meaning where Triton's differs."""

from __future__ import annotations

import math

from planish.backends.gpu.codegen.conversions import (
    FLOAT8_NAMES,
    before_quantizing,
    without_bfloat16,
)
from planish.backends.gpu.terms import Kept
from planish.backends.kernel import Kernel
from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Bitcast, Cast, Const, Expr, apply, const
from planish.ir.reductions import Dot, Reduce, Reduction, anchor_of
from planish.ir.scalar import TRANSCENDENTALS, Op
from planish.ir.terms import Term, walk

_ANY_TYPE = {
    Op.abs: "tl.abs({0})",
    Op.not_: "~{0}",
    Op.add: "{0} + {1}",
    Op.sub: "{0} - {1}",
    Op.mul: "{0} * {1}",
    Op.and_: "{0} & {1}",
    Op.or_: "{0} | {1}",
    Op.xor: "{0} ^ {1}",
    Op.eq: "{0} == {1}",
    Op.lt: "{0} < {1}",
    Op.le: "{0} <= {1}",
    Op.min: "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    Op.max: "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
}
_BOOLEAN = {
    Op.abs: "{0}",
    Op.add: "{0} | {1}",
    Op.max: "{0} | {1}",
    Op.mul: "{0} & {1}",
    Op.min: "{0} & {1}",
}
_INTEGER = {
    Op.neg: "0 - {0}",
    Op.div: "tl.where({1} == 0, {1}, {0} // ({1} + ({1} == 0).to({1}.dtype)))",
    Op.rem: "{0} % ({1} + ({1} == 0).to({1}.dtype))",
    **dict.fromkeys([Op.floor, Op.ceil, Op.trunc, Op.rint], "{0}"),
}
_FLOAT = {
    Op.neg: "{0} * -1.0",  # Triton's own subtracts from zero, and so never gives -0.
    Op.div: "{0} / {1}",
    Op.rem: "libdevice.fmod({0}, {1})",
    Op.rint: "libdevice.nearbyint({0})",  # Triton 3.6 has no rint for AMD.
    Op.pow: "libdevice.pow({0}, {1})",
}
_FLOAT32 = {Op.div: "tl.div_rn({0}, {1})", Op.sqrt: "tl.sqrt_rn({0})"}
_BEFORE_ROUNDING = {Op.div: "{0} / {1}", Op.exp: "tl.exp({0})"}

# A minimax fit of log(erfc(t)) / t for t >= 0, lowest power first. erfc is then within 3e-8.
_LOG_ERFC = (
    -1.12838089,
    -0.636586462,
    -0.102983942,
    0.0197501024,
    -7.56736004e-4,
    -8.78867203e-4,
    2.55260933e-4,
    -2.41381887e-5,
)


def type_name(dtype: DType) -> str:
    if dtype in FLOAT8_NAMES:
        return f"tl.float8{FLOAT8_NAMES[dtype]}"
    return "tl.int1" if dtype is DType.bool else f"tl.{dtype.name}"


def operation(op: Op, dtype: DType, *, rounded: bool = False) -> str:
    """With `rounded`, the result ends up in 16 bits, so float32's last few may be wrong."""
    if dtype is DType.bool:
        special = _BOOLEAN
    elif dtype.is_integer:
        special = _INTEGER | _shifts(dtype)
    elif dtype is DType.float32:
        special = _FLOAT | _FLOAT32 | (_BEFORE_ROUNDING if rounded else {})
    else:
        special = _FLOAT
    return special.get(op) or _ANY_TYPE.get(op) or f"libdevice.{op}({{0}})"


def cheaper(x: Apply) -> Expr | None:
    """Return a quicker form of a float32 operation whose result ends up in 16 bits."""
    match x.op, x.operands:
        case Op.div, (dividend, Const(value=divisor)) if 1e-9 < abs(divisor) < 1e9:
            return apply(Op.mul, dividend, 1 / divisor)
        case Op.add, (Apply(op=Op.tanh) as tanh, Const(value=1)) | (
            Const(value=1),
            Apply(op=Op.tanh) as tanh,
        ):
            return apply(Op.div, 2, apply(Op.exp, tanh.operands[0] * -2) + 1)  # As in a GELU.
    return None


def as_erfc(x: Apply) -> tuple[Expr, Expr] | None:
    """If `x` is 1 + erf(t), as in a GELU, return whether t < 0, and log2(erfc(|t|))."""
    for one, erf in (x.operands, x.operands[::-1]) if x.op is Op.add else ():
        match one, erf:
            case Const(value=1), Apply(op=Op.erf, operands=(argument,)):
                t, scale = without_scale(argument)
                if not 0.1 < scale < 10:  # Its eighth power must stay well inside float32.
                    t, scale = argument, 1
                terms = [c * scale**n / math.log(2) for n, c in enumerate(_LOG_ERFC, 1)]
                slope: Expr = const(terms.pop(), t.dtype)
                for term in reversed(terms):
                    slope = slope * abs(t) + term
                return t < 0, slope * abs(t)
    return None


def without_scale(x: Expr) -> tuple[Expr, float]:
    """Split off the moderate positive constants that multiply or divide `x`."""
    if isinstance(x, Apply) and x.op in (Op.mul, Op.div):
        for rest, scale in (x.operands, x.operands[::-1])[: 2 if x.op is Op.mul else 1]:
            if isinstance(scale, Const) and 1e-4 < scale.value < 1e4:
                bare, inner = without_scale(rest)
                return bare, inner * (scale.value if x.op is Op.mul else 1 / scale.value)
    return x, 1.0


def _shifts(dtype: DType) -> dict[Op, str]:
    last = dtype.bits - 1
    fits, count = f"({{1}} >= 0) & ({{1}} <= {last})", f"({{1}} & {last})"
    all_out = f"{{0}} >> {last}" if dtype.kind == "int" else "{0} & 0"
    return {
        Op.shl: f"tl.where({fits}, {{0}} << {count}, {{0}} & 0)",
        Op.shr: f"tl.where({fits}, {{0}} >> {count}, {all_out})",
    }


def conversion(source: DType, to: DType) -> str:
    """As `scalar.convert`."""
    if to is DType.bool:
        return "{0} != 0"
    text = "{0}"
    if source.is_float and to.is_integer:
        wide = DType.uint64 if to is DType.uint64 else DType.int64
        low, high = wide.limits
        inside = f"tl.where({{0}} == {{0}}, {{0}}, 0.0).to({type_name(wide)})"
        floored = f"tl.where({{0}} <= {float(low)}, {_scalar(low, wide)}, {inside})"
        text = f"tl.where({{0}} >= {float(high)}, {_scalar(high, wide)}, {floored})"
    return text + "".join(f".to({type_name(step)})" for step in dict.fromkeys([to, to.compute]))


def reinterpretation(dtype: DType) -> str:
    return f"{{0}}.to({type_name(dtype)}, bitcast=True)"


def constant(x: Const) -> str:
    if x.dtype.is_float and (not math.isfinite(x.value) or str(x.value) == "-0.0"):
        word = DType[f"int{x.dtype.bits}"]
        return reinterpretation(x.dtype).format(_scalar(x.array.view(word.numpy).item(), word))
    return _scalar(x.value, x.dtype)


def _scalar(value: float, dtype: DType) -> str:
    return f"tl.full((), {value!r}, {type_name(dtype)})"


def hides_last_bits(kernel: Kernel) -> bool:
    """Tell whether a kernel is inexact anyway, and rounds its result to 16 or 8 bits."""
    stored, body = kernel.target.value.dtype, kernel.body
    body = without_bfloat16(body) if stored.bits == 16 else body
    is_half, anchor = stored.bits == 16 and body.dtype.is_float, anchor_of(body)
    result = body if is_half else before_quantizing(body) if stored.bits == 8 else None
    if result is not None and not is_half and any(isinstance(x, Kept) for x in walk(result)):
        result = without_bfloat16(result)
    operands = anchor.children if isinstance(anchor, Dot) else ()  # They are decoded exactly.
    terms = list(walk(result, enter=lambda term: term not in operands))
    kept = (x for x in terms if isinstance(x, Kept) and x.variables >= {*kernel.indices})
    if any(x.target.value.dtype.bits != 16 for x in kept):  # A row's scale may be a little off.
        return False
    return any(_is_inexact(x, is_half) for x in terms) and not any(map(_jumps, terms))


def _is_inexact(term: Term, is_half: bool) -> bool:
    """Integer sums are exact, and so are most plain sums of what has been dequantised."""
    if isinstance(term, Reduction):
        return term.dtype.is_float and (is_half or not isinstance(term, Reduce))
    return isinstance(term, Apply) and term.op in TRANSCENDENTALS


def _jumps(term: Term) -> bool:
    if isinstance(term, Cast):
        return term.operand.dtype.is_float and not term.to.is_float
    steps = (Op.floor, Op.ceil, Op.trunc, Op.rint, Op.rem)
    return isinstance(term, Bitcast) or (isinstance(term, Apply) and term.op in steps)
