"""Vector functions of floats, each within 4 units in the last place. The rest go to libm by lane.

The polynomials that are listed are minimax fits for float32, lowest power first. float64 takes
Taylor's series.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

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
_LN2_LOW = -2.1219444005469057e-4
_LARGEST_REDUCED_ANGLE = 1e6


def _taylor(powers: Iterable[int], sign: int = 1) -> tuple[float, ...]:
    return tuple(sign ** (k // 2) / math.factorial(k) for k in powers)


class _Format(NamedTuple):
    """A type of float, and the approximations that are precise enough for it."""

    element: str
    word: str
    fraction_bits: int
    bias: int
    exp: Sequence[float]
    expm1: Sequence[float]
    sinh: Sequence[float]
    atanh: Sequence[float]
    sin: Sequence[float]
    cos: Sequence[float]
    half_pi: Sequence[float]
    """In parts. All but the last have so few bits that their products with a count are exact."""

    @property
    def rounder(self) -> float:
        """Adding it rounds to an integer n, and leaves 2^n's exponent field in the low bits."""
        return math.ldexp(1.5, self.fraction_bits) + self.bias


_SINGLE = _Format(
    *("float", "i32", 23, 127),
    exp=(1.0, *_EXPM1),
    expm1=_taylor(range(2, 8)),
    sinh=_taylor(range(3, 12, 2)),
    atanh=_ATANH,
    sin=_SIN,
    cos=_COS,
    half_pi=(1.5707963267341256, 6.077100506506192e-11),
)
_DOUBLE = _Format(
    *("double", "i64", 52, 1023),
    exp=_taylor(range(14)),
    expm1=_taylor(range(2, 15)),
    sinh=_taylor(range(3, 20, 2)),
    atanh=[2 / k for k in range(1, 22, 2)],
    sin=_taylor(range(3, 18, 2), -1),
    cos=_taylor(range(0, 19, 2), -1),
    half_pi=(1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21),
)
_ROUNDER = _SINGLE.rounder


def _format(x: Reg) -> _Format:
    return _SINGLE if x.type.element == "float" else _DOUBLE


def transcendental(b: Block, op: Op, operands: Sequence[Reg]) -> Reg:
    if op in _FLOAT32_ONLY and _format(operands[0]) is _DOUBLE:
        return _by_lane(b, op.value, operands)
    if op not in _IDENTITIES_NEAR_ZERO | _CONSTANTS_NEAR_ZERO:
        return _VECTOR_FORMS[op](b, *b.alike(*operands))
    # The powers of a tiny number are subnormal, and arithmetic on those is slow.
    [x] = operands
    is_tiny = b.compare("olt", b.intrinsic("fabs", x), 2.0 ** -(_format(x).fraction_bits + 2))
    result = _VECTOR_FORMS[op](b, b.select(is_tiny, 0.0, x))
    return b.select(is_tiny, x, result) if op in _IDENTITIES_NEAR_ZERO else result


def remainder(b: Block, x: Reg, y: Reg) -> Reg:
    """C's `fmod`, which is exact. The quotient may have been rounded up to a whole number."""
    x, y = b.alike(x, y)
    size, step = (b.intrinsic("fabs", each) for each in (x, y))
    is_less = b.compare("olt", size, step)
    dividend = b.select(is_less, 0.0, size)
    quotient = b.intrinsic("trunc", b.binary("fdiv", dividend, step))
    rest = b.intrinsic("fma", b.mul(quotient, -1.0), step, dividend)
    rest = b.select(is_less, size, b.select(b.compare("olt", rest, 0.0), b.add(rest, step), rest))
    is_inexact = b.compare("oge", quotient, 2.0 ** _format(x).fraction_bits)
    is_defined = b.binary("and", b.compare("olt", size, math.inf), b.compare("ogt", step, 0.0))
    is_rare = b.binary("and", is_inexact, is_defined)
    return _unless(b, is_rare, "fmod", [x, y], b.intrinsic("copysign", rest, x))


def _unless(b: Block, is_rare: Reg, name: str, operands: Sequence[Reg], usual: Reg) -> Reg:
    """Return `usual`, but the C library's result in the rare lanes."""
    result = b.variable(usual)
    with b.when(b.any(is_rare)) as rare:
        result.set(rare, rare.select(is_rare, _by_lane(rare, name, operands), usual))
    return result.get(b)


def _by_lane(b: Block, name: str, operands: Sequence[Reg]) -> Reg:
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
    return b.convert("bitcast", x, _format(x).word)


def _float(b: Block, bits: Reg) -> Reg:
    return b.convert("bitcast", bits, "float" if bits.type.bits == 32 else "double")


def _power_of_two(b: Block, rounded: Reg) -> Reg:
    """Return 2^n, given n + the rounder. It is 0 for n = -bias."""
    return _float(b, b.binary("shl", _bits(b, rounded), _format(rounded).fraction_bits))


def _in_powers_of_two(b: Block, x: Reg, least: float, most: float) -> tuple[Reg, Reg, Reg]:
    """Clamp x, and split it as n ln(2) + r. Return n + the rounder, n and r."""
    x = b.smaller(most * math.log(2), b.larger(least * math.log(2), x))
    rounded = b.fma(x, _LOG2_E, _format(x).rounder)
    n = b.sub(rounded, _format(x).rounder)
    return rounded, n, b.fma(n, -_LN2_LOW, b.fma(n, -_LN2_HIGH, x))


def _exp(b: Block, x: Reg, halvings: int = 0) -> Reg:
    f = _format(x)
    # So low a bound makes both halves 0 for -inf, with no slow underflow.
    rounded, n, r = _in_powers_of_two(b, x, -2 * f.bias, f.bias + 3)
    # In two halves, as 2^n itself may be out of range where the result is not.
    half = b.fma(n, 0.5, f.rounder)
    rest = b.sub(rounded, b.sub(half, f.rounder - halvings))
    return b.mul(b.mul(_polynomial(b, r, f.exp), _power_of_two(b, half)), _power_of_two(b, rest))


def _expm1(b: Block, x: Reg) -> Reg:
    f = _format(x)
    rounded, n, r = _in_powers_of_two(b, x, -f.fraction_bits - 3, f.bias + 1.4)
    near = b.fma(b.mul(r, r), _polynomial(b, r, f.expm1), r)
    half = _power_of_two(b, b.sub(rounded, 1.0))  # 2^n itself may be out of range.
    far = b.mul(b.fma(half, near, b.sub(half, 0.5)), 2.0)
    return b.intrinsic("copysign", b.select(b.compare("oeq", n, 0.0), near, far), x)


def _cosh(b: Block, x: Reg) -> Reg:
    half = _exp(b, b.intrinsic("fabs", x), halvings=1)
    return b.add(half, b.binary("fdiv", 0.25, half))


def _sinh(b: Block, x: Reg) -> Reg:
    size, square = b.intrinsic("fabs", x), b.mul(x, x)
    half = _exp(b, size, halvings=1)
    near = b.fma(b.mul(size, square), _polynomial(b, square, _format(x).sinh), size)
    far = b.sub(half, b.binary("fdiv", 0.25, half))
    return b.intrinsic("copysign", b.select(b.compare("olt", size, 1.0), near, far), x)


def _pow(b: Block, x: Reg, y: Reg) -> Reg:
    result = b.variable(b.mul(x, x))
    with b.when(b.any(is_other := b.compare("une", y, 2.0))) as other:
        result.set(other, other.select(is_other, _general_pow(other, x, y), result.get(other)))
    return result.get(b)


def _general_pow(b: Block, x: Reg, y: Reg) -> Reg:
    """In float64, so that a power that a float32 can hold exactly comes out exactly."""
    size = b.intrinsic("fabs", x)
    n, _, s = _split_for_log(b, b.convert("fpext", size, "double"))
    series = _polynomial(b, b.mul(s, s), [2 * _LOG2_E / k for k in range(1, 14, 2)])
    # Zero, infinity and NaN act as numbers that are far beyond the range.
    log2 = b.select(b.compare("oeq", size, 0.0), -1e60, b.fma(s, series, n))
    log2 = b.select(b.compare("olt", size, math.inf), log2, 1e60)
    t = b.smaller(200.0, b.larger(-200.0, b.mul(log2, b.convert("fpext", y, "double"))))
    rounded = b.add(t, _DOUBLE.rounder)
    terms = [math.log(2) ** k / math.factorial(k) for k in range(10)]
    part = _polynomial(b, b.sub(t, b.sub(rounded, _DOUBLE.rounder)), terms)
    power = b.convert("fptrunc", b.mul(part, _power_of_two(b, rounded)), "float")
    half = b.mul(b.intrinsic("fabs", y), 0.5)
    is_odd = b.compare("oeq", b.sub(half, b.intrinsic("floor", half)), 0.5)
    is_whole = b.compare("oeq", b.intrinsic("floor", y), y)
    is_negative = b.binary("and", b.compare("olt", x, 0.0), b.compare("ogt", x, -math.inf))
    is_nan = b.binary("and", is_negative, b.binary("xor", is_whole, -1))
    power = b.select(b.binary("or", is_nan, b.compare("uno", x, y)), math.nan, power)
    is_one = b.compare("oeq", b.select(is_whole, size, x), 1.0)
    power = b.select(b.binary("or", is_one, b.compare("oeq", y, 0.0)), 1.0, power)
    return b.select(is_odd, b.intrinsic("copysign", power, x), power)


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
    size = b.intrinsic("fabs", x)
    if _format(x) is _SINGLE:
        gap = _one_less_exp2(b, b.mul(b.smaller(10.0, size), -2 * _LOG2_E))
    else:
        gap = b.sub(0.0, _expm1(b, b.mul(size, -2.0)))
    return b.intrinsic("copysign", b.binary("fdiv", gap, b.sub(2.0, gap)), x)


def _split_for_log(b: Block, x: Reg) -> tuple[Reg, Reg, Reg]:
    """Return n, t and s, where a normal x is 2^n (1 + t), and 1 + t is (1 + s) / (1 - s)."""
    f, bits = _format(x), _bits(b, x)
    # So that the mantissa lies within a factor of sqrt(2) of 1.
    root_half = int(math.ldexp(f.bias - 2 + math.sqrt(2), f.fraction_bits))
    exponent = b.binary("ashr", b.sub(bits, root_half), f.fraction_bits)
    mantissa = _float(b, b.sub(bits, b.binary("shl", exponent, f.fraction_bits)))
    t = b.sub(mantissa, 1.0)
    s = b.binary("fdiv", t, b.add(mantissa, 1.0))
    return b.convert("sitofp", b.convert("trunc", exponent, "i32"), f.element), t, s


def _log(b: Block, x: Reg) -> Reg:
    f = _format(x)
    subnormal = b.compare("olt", x, 2.0 ** (1 - f.bias))
    scaled = b.sub(_float(b, b.binary("or", _bits(b, x), f.bias << f.fraction_bits)), 1.0)
    n, t, s = _split_for_log(b, b.select(subnormal, scaled, x))
    n = b.select(subnormal, b.sub(n, f.bias - 1), n)
    square = b.mul(s, s)  # The series starts with 2s, which is t - st, and t is exact.
    rest = b.fma(s, b.fma(square, _polynomial(b, square, f.atanh[1:]), b.mul(t, -1.0)), t)
    result = b.fma(n, _LN2_HIGH, b.fma(n, _LN2_LOW, rest))
    result = b.select(b.compare("olt", x, math.inf), result, x)
    result = b.select(b.compare("oeq", x, 0.0), -math.inf, result)
    return b.select(b.compare("olt", x, 0.0), math.nan, result)


def _log1p(b: Block, x: Reg) -> Reg:
    """The second term undoes the rounding of 1 + x."""
    whole = b.add(x, 1.0)
    lost = b.binary("fdiv", b.sub(x, b.sub(whole, 1.0)), b.larger(2.0**-60, whole))
    corrected = b.add(_log(b, whole), lost)
    is_itself = b.binary("or", b.compare("oeq", whole, 1.0), b.compare("oeq", x, math.inf))
    return b.select(is_itself, x, corrected)


def _atanh(b: Block, x: Reg) -> Reg:
    size = b.intrinsic("fabs", x)
    result = b.mul(_log1p(b, b.binary("fdiv", b.add(size, size), b.sub(1.0, size))), 0.5)
    return b.intrinsic("copysign", b.select(b.compare("ogt", size, 1.0), math.nan, result), x)


def _log1p_or_log_of_twice(b: Block, near: Reg, x: Reg) -> Reg:
    """The second is for an x so large that `near`, which is made of its square, may overflow."""
    is_large = b.compare("ogt", x, 2.0 ** (_format(x).fraction_bits + 1))
    result = _log1p(b, b.select(is_large, x, near))
    return b.select(is_large, b.add(result, math.log(2)), result)


def _asinh(b: Block, x: Reg) -> Reg:
    size = b.intrinsic("fabs", x)
    root = b.intrinsic("sqrt", b.fma(x, x, 1.0))
    near = b.fma(size, b.binary("fdiv", size, b.add(root, 1.0)), size)
    return b.intrinsic("copysign", _log1p_or_log_of_twice(b, near, size), x)


def _acosh(b: Block, x: Reg) -> Reg:
    t = b.sub(x, 1.0)
    near = b.add(t, b.intrinsic("sqrt", b.fma(t, t, b.add(t, t))))
    return b.select(b.compare("olt", x, 1.0), math.nan, _log1p_or_log_of_twice(b, near, x))


def _trigonometric(b: Block, x: Reg, op: Op) -> Reg:
    f, reduced = _format(x), b.convert("fpext", x, "double")
    rounded = b.fma(reduced, 2 / math.pi, 1.5 * 2**52)
    turns = b.sub(rounded, 1.5 * 2**52)
    for part in f.half_pi:
        reduced = b.fma(turns, -part, reduced)
    r = b.convert("fptrunc", reduced, f.element)
    quadrant = b.add(b.convert("trunc", _bits(b, rounded), f.word), op is Op.cos)
    square = b.mul(r, r)
    sine = b.intrinsic("copysign", b.fma(b.mul(r, square), _polynomial(b, square, f.sin), r), r)
    cosine, is_odd = _polynomial(b, square, f.cos), b.convert("trunc", quadrant, "i1")
    result = b.select(is_odd, cosine, sine)
    if op is Op.tan:
        result = b.binary("fdiv", result, b.select(is_odd, b.mul(sine, -1.0), cosine))
    else:
        sign = b.binary("shl", b.binary("and", quadrant, 2), x.type.bits - 2)
        result = _float(b, b.binary("xor", _bits(b, result), sign))
    size = b.intrinsic("fabs", x)
    is_large = b.compare("ogt", size, _LARGEST_REDUCED_ANGLE)
    is_rare = b.binary("and", is_large, b.compare("olt", size, math.inf))
    return _unless(b, is_rare, op.value, [x], result)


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
    Op.sinh: _sinh,
    Op.cosh: _cosh,
    Op.asinh: _asinh,
    Op.acosh: _acosh,
    Op.atanh: _atanh,
    **{op: partial(_arc, op=op) for op in (Op.asin, Op.acos)},
    **{op: partial(_trigonometric, op=op) for op in (Op.sin, Op.cos, Op.tan)},
}
_FLOAT32_ONLY = {Op.pow, Op.erf, Op.atan, Op.asin, Op.acos}
_CONSTANTS_NEAR_ZERO = {Op.cos, Op.cosh, Op.acos}
_IDENTITIES_NEAR_ZERO = {
    *(Op.sin, Op.tan, Op.asin, Op.atan, Op.sinh, Op.tanh, Op.asinh, Op.atanh, Op.expm1, Op.log1p)
}
