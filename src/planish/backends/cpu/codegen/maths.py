"""Vector float32 functions, each within 4 units in the last place. The rest go to libm by lane.

The polynomials that are listed are minimax fits, lowest power first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from planish.backends.cpu.codegen.llvm import Block, Reg, Type, constant
from planish.ir.scalar import Op

_EXPM1 = (0.999999705, 0.499991461, 0.166676401, 0.0418983901, 0.0082902294)
"""(e^r - 1) / r for |r| <= ln(2)/2."""
_EXP2M1 = (0.693147188, 0.240226511, 0.0555035711, 0.00961803077, 0.00133908669, 0.000154697348)
"""(2^r - 1) / r for |r| <= 1/2."""
_LOG2_ERFC = (
    *(-1.62790709, -0.918443463, -0.14832984, 0.0278753434),
    *(-0.000296784863, -0.0018058891, 0.00054966788, -5.87291408e-05),
)
"""log2(erfc(x)) / x for x <= 4, past which erf rounds to 1."""
_ATANH = (2.0, 0.666667771, 0.399774435, 0.29874596)
"""2 atanh(s) / s, in s^2."""
_SIN = (-0.166666542, 0.0083321315, -0.000195108392)
"""(sin(r) - r) / r^3, in r^2, for |r| <= pi/4."""
_COS = (1.0, -0.499999997, 0.0416666207, -0.0013886678, 2.43822515e-05)
_ATAN = (
    *(-0.333331527, 0.199937728, -0.142110551, 0.106660037),
    *(-0.0755221232, 0.0432118376, -0.0163679137, 0.00292068867),
)
"""(atan(r) - r) / r^3, in r^2, for |r| <= 1."""
_ASIN = (0.166667525, 0.0749529764, 0.0454703758, 0.0241795156, 0.0421663068)
"""(asin(r) - r) / r^3, in r^2, for |r| <= 1/2."""

NEGLIGIBLE = -88.0
"""Its exponential is below the least normal float32."""

_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 0.693359375
"""So few bits that its product with an exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_HALF_PI_HIGH, _HALF_PI_LOW = 1.5707963267341256, 6.077100506506192e-11
_LARGEST_REDUCED_ANGLE = 1e6
_FRACTION_BITS, _BIAS = 23, 127
_ROUNDER = 1.5 * 2**_FRACTION_BITS + _BIAS
"""Adding it rounds to an integer n, and leaves the exponent field of 2^n in the low bits."""


def transcendental(b: Block, op: Op, operands: Sequence[Reg]) -> Reg:
    if operands[0].type.element == "float" and op in _VECTOR_FORMS:
        return _VECTOR_FORMS[op](b, *b.alike(*operands))
    return by_lane(b, op.value, operands)


def by_lane(b: Block, name: str, operands: Sequence[Reg]) -> Reg:
    """Call a function of the C library on each lane."""
    operands = b.alike(*operands)
    type_ = operands[0].type
    function, scalar = name + "f" * (type_.element == "float"), Type(type_.element)
    if type_.lanes == 1:
        return b.call(function, scalar, *operands)
    slots = [b.variable(x) for x in operands]
    with b.loop(0, type_.lanes) as (each, lane):
        places = [each.offset(slot.address, lane, scalar.element) for slot in slots]
        each.store(
            each.call(function, scalar, *(each.load(scalar, at) for at in places)), places[0]
        )
    return slots[0].get(b)


def _polynomial(b: Block, x: Reg, coefficients: Sequence[float]) -> Reg:
    result = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = b.fma(result, x, coefficient)
    return result


def _bits(b: Block, x: Reg) -> Reg:
    return b.convert("bitcast", x, "i32")


def _float(b: Block, bits: Reg) -> Reg:
    return b.convert("bitcast", bits, "float")


def _power_of_two(b: Block, rounded: Reg) -> Reg:
    """Return 2^n, given n + _ROUNDER. It is 0 for n = -127."""
    return _float(b, b.binary("shl", _bits(b, rounded), _FRACTION_BITS))


def _exp(b: Block, x: Reg) -> Reg:
    x = b.smaller(89.0, b.larger(-104.0, x))
    rounded = b.fma(x, _LOG2_E, _ROUNDER)
    n = b.sub(rounded, _ROUNDER)
    r = b.fma(n, -_LN2_LOW, b.fma(n, -_LN2_HIGH, x))
    mantissa = _polynomial(b, r, (1.0, *_EXPM1))
    # In two halves, as 2^n itself may be out of range where the result is not.
    half = b.fma(n, 0.5, _ROUNDER)
    rest = b.sub(rounded, b.sub(half, _ROUNDER))
    return b.mul(b.mul(mantissa, _power_of_two(b, half)), _power_of_two(b, rest))


def _expm1(b: Block, x: Reg) -> Reg:
    inside = b.smaller(89.0, b.larger(-18.0, x))
    rounded = b.fma(inside, _LOG2_E, _ROUNDER)
    n = b.sub(rounded, _ROUNDER)
    r = b.fma(n, -_LN2_LOW, b.fma(n, -_LN2_HIGH, inside))
    near = b.fma(b.mul(r, r), _polynomial(b, r, [1 / math.factorial(k) for k in range(2, 8)]), r)
    half = _power_of_two(b, b.sub(rounded, 1.0))  # 2^n itself may be out of range.
    far = b.mul(b.fma(half, near, b.sub(half, 0.5)), 2.0)
    return b.intrinsic("copysign", b.select(b.compare("oeq", n, 0.0), near, far), x)


def _pow(b: Block, x: Reg, y: Reg) -> Reg:
    result = b.variable(b.mul(x, x))
    with b.when(b.any(is_other := b.compare("une", y, 2.0))) as other:
        result.set(other, other.select(is_other, _general_pow(other, x, y), result.get(other)))
    return result.get(b)


def _general_pow(b: Block, x: Reg, y: Reg) -> Reg:
    """In float64, so that a power that a float32 can hold exactly comes out exactly."""
    fraction_bits, bias, root_half = 52, 1023, 0x3FE6A09E667F3BCD
    size = b.intrinsic("fabs", x)
    bits = b.convert("bitcast", b.convert("fpext", size, "double"), "i64")
    exponent = b.binary("ashr", b.sub(bits, root_half), fraction_bits)
    mantissa = b.convert("bitcast", b.sub(bits, b.binary("shl", exponent, fraction_bits)), "double")
    s = b.binary("fdiv", b.sub(mantissa, 1.0), b.add(mantissa, 1.0))
    series = _polynomial(b, b.mul(s, s), [2 * _LOG2_E / k for k in range(1, 14, 2)])
    log2 = b.fma(s, series, b.convert("sitofp", b.convert("trunc", exponent, "i32"), "double"))
    t = b.smaller(200.0, b.larger(-200.0, b.mul(log2, b.convert("fpext", y, "double"))))
    rounder = 1.5 * 2**fraction_bits + bias
    rounded = b.add(t, rounder)
    terms = [math.log(2) ** k / math.factorial(k) for k in range(10)]
    part = _polynomial(b, b.sub(t, b.sub(rounded, rounder)), terms)
    scale = b.binary("shl", b.convert("bitcast", rounded, "i64"), fraction_bits)
    power = b.mul(part, b.convert("bitcast", scale, "double"))
    is_zero = b.binary("and", b.compare("oeq", x, 0.0), b.compare("ogt", y, 0.0))
    is_nan = b.binary("and", b.compare("uno", x, x), b.compare("une", y, 0.0))
    stays = b.binary("or", is_zero, is_nan)
    power = b.select(stays, size, b.convert("fptrunc", power, "float"))
    half = b.mul(b.intrinsic("fabs", y), 0.5)
    is_odd = b.compare("oeq", b.sub(half, b.intrinsic("floor", half)), 0.5)
    result = b.variable(b.select(is_odd, b.intrinsic("copysign", power, x), power))
    is_finite = b.compare("olt", b.add(size, b.intrinsic("fabs", y)), math.inf)
    base = b.select(b.compare("oeq", b.intrinsic("floor", y), y), size, x)
    is_usual = b.binary("or", b.binary("and", b.compare("ogt", base, 0.0), is_finite), stays)
    is_rare = b.binary("xor", is_usual, -1)
    with b.when(b.any(is_rare)) as rare:
        result.set(rare, rare.select(is_rare, by_lane(rare, "pow", [x, y]), result.get(rare)))
    return result.get(b)


def softmax_weight(b: Block, x: Reg) -> Reg:
    """Return e^x for x <= 0 or NaN, within 2e-7, and exactly 0 from `NEGLIGIBLE` down."""
    x = b.larger(NEGLIGIBLE, x)
    rounded = b.fma(x, _LOG2_E, _ROUNDER)
    r = b.fma(b.sub(rounded, _ROUNDER), -math.log(2), x)
    return b.mul(_polynomial(b, r, (1.0, *_EXPM1)), _power_of_two(b, rounded))


def _one_less_exp2(b: Block, t: Reg) -> Reg:
    """Return 1 - 2^t for t in [-126, 0], accurately also near 0."""
    rounded = b.add(t, _ROUNDER)
    minus_r = b.sub(b.sub(rounded, _ROUNDER), t)
    scale = _power_of_two(b, rounded)
    alternating = [c * (-1) ** power for power, c in enumerate(_EXP2M1)]
    return b.fma(b.mul(scale, minus_r), _polynomial(b, minus_r, alternating), b.sub(1.0, scale))


def _erf(b: Block, x: Reg) -> Reg:
    size = b.smaller(4.0, b.intrinsic("fabs", x))
    return b.intrinsic(
        "copysign", _one_less_exp2(b, b.mul(size, _polynomial(b, size, _LOG2_ERFC))), x
    )


def _tanh(b: Block, x: Reg) -> Reg:
    gap = _one_less_exp2(b, b.mul(b.smaller(10.0, b.intrinsic("fabs", x)), -2 * _LOG2_E))
    return b.intrinsic("copysign", b.binary("fdiv", gap, b.sub(2.0, gap)), x)


def _log(b: Block, x: Reg) -> Reg:
    subnormal = b.compare("olt", x, 2.0**-126)
    bits = _bits(b, b.select(subnormal, b.mul(x, 2.0**_FRACTION_BITS), x))
    root_half = 0x3F3504F3  # So that the mantissa lies within a factor of sqrt(2) of 1.
    exponent = b.binary("ashr", b.sub(bits, root_half), _FRACTION_BITS)
    mantissa = _float(b, b.sub(bits, b.binary("shl", exponent, _FRACTION_BITS)))
    n = b.convert("sitofp", exponent, "float")
    n = b.select(subnormal, b.sub(n, _FRACTION_BITS), n)
    s = b.binary("fdiv", b.sub(mantissa, 1.0), b.add(mantissa, 1.0))
    result = b.fma(n, _LN2_HIGH, b.fma(s, _polynomial(b, b.mul(s, s), _ATANH), b.mul(n, _LN2_LOW)))
    result = b.select(b.compare("olt", x, math.inf), result, x)
    result = b.select(b.compare("oeq", x, 0.0), -math.inf, result)
    return b.select(b.compare("olt", x, 0.0), math.nan, result)


def _log1p(b: Block, x: Reg) -> Reg:
    """The factor x / ((1 + x) - 1) undoes the rounding of 1 + x."""
    whole = b.add(x, 1.0)
    corrected = b.mul(_log(b, whole), b.binary("fdiv", x, b.sub(whole, 1.0)))
    is_itself = b.binary("or", b.compare("oeq", whole, 1.0), b.compare("oeq", x, math.inf))
    return b.select(is_itself, x, corrected)


def _sinusoid(b: Block, x: Reg, op: Op) -> Reg:
    wide = b.convert("fpext", x, "double")
    rounded = b.fma(wide, 2 / math.pi, 1.5 * 2**52)
    turns = b.sub(rounded, 1.5 * 2**52)
    reduced = b.fma(turns, -_HALF_PI_LOW, b.fma(turns, -_HALF_PI_HIGH, wide))
    r = b.convert("fptrunc", reduced, "float")
    quadrant = b.add(b.convert("trunc", b.convert("bitcast", rounded, "i64"), "i32"), op is Op.cos)
    square = b.mul(r, r)
    sine = b.intrinsic("copysign", b.fma(b.mul(r, square), _polynomial(b, square, _SIN), r), r)
    is_odd = b.convert("trunc", quadrant, "i1")
    unsigned = _bits(b, b.select(is_odd, _polynomial(b, square, _COS), sine))
    sign = b.binary("shl", b.binary("and", quadrant, 2), 30)
    result = b.variable(_float(b, b.binary("xor", unsigned, sign)))
    too_large = b.compare("ogt", b.intrinsic("fabs", x), _LARGEST_REDUCED_ANGLE)
    with b.when(b.any(too_large)) as rare:
        result.set(rare, rare.select(too_large, by_lane(rare, op.value, [x]), result.get(rare)))
    return result.get(b)


def _atan(b: Block, x: Reg) -> Reg:
    size = b.intrinsic("fabs", x)
    is_large = b.compare("ogt", size, 1.0)
    r = b.select(is_large, b.binary("fdiv", 1.0, size), size)
    square = b.mul(r, r)
    angle = b.fma(b.mul(r, square), _polynomial(b, square, _ATAN), r)
    return b.intrinsic("copysign", b.select(is_large, b.sub(math.pi / 2, angle), angle), x)


def _arc(b: Block, x: Reg, op: Op) -> Reg:
    """Past 1/2, acos(x) = 2 asin(sqrt((1 - x) / 2))."""
    size = b.intrinsic("fabs", x)
    is_large = b.compare("ogt", size, 0.5)
    square = b.select(is_large, b.fma(size, -0.5, 0.5), b.mul(x, x))
    r = b.select(is_large, b.intrinsic("sqrt", square), size)
    angle = b.fma(b.mul(r, square), _polynomial(b, square, _ASIN), r)
    if op is Op.asin:
        angle = b.select(is_large, b.fma(angle, -2.0, math.pi / 2), angle)
        return b.intrinsic("copysign", angle, x)
    angle = b.intrinsic("copysign", angle, x)
    far = b.fma(angle, 2.0, b.select(b.compare("olt", x, 0.0), constant(math.pi, x.type), 0.0))
    return b.select(is_large, far, b.sub(math.pi / 2, angle))


_VECTOR_FORMS: dict[Op, Callable[..., Reg]] = {
    Op.expm1: _expm1,
    Op.pow: _pow,
    Op.exp: _exp,
    Op.erf: _erf,
    Op.tanh: _tanh,
    Op.log: _log,
    Op.log1p: _log1p,
    Op.atan: _atan,
    Op.asin: lambda b, x: _arc(b, x, Op.asin),
    Op.acos: lambda b, x: _arc(b, x, Op.acos),
    Op.sin: lambda b, x: _sinusoid(b, x, Op.sin),
    Op.cos: lambda b, x: _sinusoid(b, x, Op.cos),
}
