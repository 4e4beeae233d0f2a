"""Conversions of the types that hardware lacks, as plain integer and float32 expressions.

A back end loads and stores `storage(dtype)`, and goes through `decode` and `encode`. The bits are
those of ml_dtypes: one element to a byte, in the low bits.
"""

from __future__ import annotations

from dataclasses import dataclass

from planish.ir.dtypes import DType
from planish.ir.expr import Expr, bitcast, cast, const, equal, is_nan, minimum, select

_WORD = DType.uint32
_FRACTION_BITS, _BIAS = 23, 127
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


@dataclass(frozen=True)
class _Format:
    """A float with a sign bit and subnormals. Codes are given without their sign."""

    fraction_bits: int
    bias: int
    largest: int
    overflow: int
    """What a value past the largest becomes: infinity, NaN, or the largest again."""
    nan: int | None
    """Where this is the sign bit, the format has no negative zero."""

    @property
    def dropped_bits(self) -> int:
        return _FRACTION_BITS - self.fraction_bits

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def least_subnormal(self) -> float:
        return self.least_normal / (1 << self.fraction_bits)


_FORMATS = {
    DType.float16: _Format(10, bias=15, largest=0x7BFF, overflow=0x7C00, nan=0x7E00),
    DType.float4_e2m1fn: _Format(1, bias=1, largest=0x07, overflow=0x07, nan=None),
    DType.float6_e2m3fn: _Format(3, bias=1, largest=0x1F, overflow=0x1F, nan=None),
    DType.float6_e3m2fn: _Format(2, bias=3, largest=0x1F, overflow=0x1F, nan=None),
    DType.float8_e4m3fn: _Format(3, bias=7, largest=0x7E, overflow=0x7F, nan=0x7F),
    DType.float8_e4m3fnuz: _Format(3, bias=8, largest=0x7F, overflow=0x80, nan=0x80),
    DType.float8_e5m2: _Format(2, bias=15, largest=0x7B, overflow=0x7C, nan=0x7E),
    DType.float8_e5m2fnuz: _Format(2, bias=16, largest=0x7F, overflow=0x80, nan=0x80),
}


def storage(dtype: DType) -> DType:
    """Return the type to load and store in place of `dtype`: itself, unless it is emulated."""
    if dtype.compute is dtype or dtype is DType.float16:
        return dtype
    return _unsigned(dtype)


def _unsigned(dtype: DType) -> DType:
    return DType[f"uint{8 * dtype.itemsize}"]


def decode(bits: Expr, dtype: DType) -> Expr:
    """Return the value, in `dtype.compute`, of what was loaded from `storage(dtype)`."""
    return bits if storage(dtype) is dtype else from_bits(bits, dtype)


def encode(x: Expr, dtype: DType) -> Expr:
    """Round or wrap `x`, which is in `dtype.compute`, to the bits of `storage(dtype)`."""
    return x if storage(dtype) is dtype else to_bits(x, dtype)


def from_bits(bits: Expr, dtype: DType) -> Expr:
    """Return the value, in `dtype.compute`, that the bits of an unsigned integer spell."""
    if dtype.compute is dtype:
        return cast(bits, dtype) if dtype is DType.bool else bitcast(bits, dtype)
    if dtype.is_integer:
        unused = 8 - dtype.bits
        return bitcast(bits << unused, dtype.compute) >> unused
    code = cast(bits, _WORD)
    if dtype is DType.bfloat16:
        word = code << 16
    elif dtype is DType.float8_e8m0fnu:
        word = _decode_power_of_two(code)
    else:
        word = _decode_float(code, _FORMATS[dtype], dtype.bits)
    return bitcast(word, DType.float32)


def to_bits(x: Expr, dtype: DType) -> Expr:
    """The inverse of `from_bits`; it rounds or wraps what `dtype` cannot hold."""
    if dtype.compute is dtype:
        return cast(x, DType.uint8) if dtype is DType.bool else bitcast(x, _unsigned(dtype))
    if dtype.is_integer:
        return bitcast(x, DType.uint8) & ((1 << dtype.bits) - 1)
    word = bitcast(x, _WORD)
    if dtype is DType.bfloat16:
        code = select(is_nan(x), (word >> 16) | 0x40, _rounded_shift(word, 16))
    elif dtype is DType.float8_e8m0fnu:
        code = _encode_power_of_two(word)
    else:
        code = _encode_float(x, _FORMATS[dtype], dtype.bits)
    return cast(code, _unsigned(dtype))


def _rounded_shift(word: Expr, count: int) -> Expr:
    """Shift right, rounding to the nearest and ties to even."""
    return (word + ((1 << count - 1) - 1) + ((word >> count) & 1)) >> count


def _decode_float(code: Expr, form: _Format, width: int) -> Expr:
    sign = 1 << width - 1
    magnitude = code & (sign - 1)
    normal = (magnitude << form.dropped_bits) + (_BIAS - form.bias << _FRACTION_BITS)
    small = cast(bitcast(magnitude, DType.int32), DType.float32) * form.least_subnormal
    word = select(magnitude < (1 << form.fraction_bits), bitcast(small, _WORD), normal)
    if form.nan == sign:
        word = select(equal(code, sign), _NAN, word)
    elif form.nan is not None:
        word = select(magnitude > form.largest, _NAN, word)
        if form.overflow != form.nan:
            word = select(equal(magnitude, form.overflow), _INFINITY, word)
    return word | ((code >> (width - 1)) << 31)


def _encode_float(x: Expr, form: _Format, width: int) -> Expr:
    sign_bit = 1 << width - 1
    sign = (bitcast(x, _WORD) >> 31) << (width - 1)
    rounded = _rounded_shift(bitcast(abs(x), _WORD), form.dropped_bits)
    normal = rounded - (_BIAS - form.bias << form.fraction_bits)
    # Adding a float whose last bit is worth the least subnormal has the hardware do the rounding.
    anchor = const(form.least_subnormal * (1 << _FRACTION_BITS), DType.float32)
    small = bitcast(abs(x) + anchor, _WORD) - bitcast(anchor, _WORD)
    magnitude = minimum(select(abs(x) < form.least_normal, small, normal), form.overflow)
    if form.nan is None:
        return select(is_nan(x), sign ^ sign_bit, magnitude | sign)
    if form.nan == sign_bit:
        return select(equal(magnitude, 0), 0, magnitude | sign)
    return select(is_nan(x), form.nan, magnitude) | sign


def _decode_power_of_two(code: Expr) -> Expr:
    least = 1 << _FRACTION_BITS - 1
    return select(equal(code, 0), least, select(equal(code, 0xFF), _NAN, code << _FRACTION_BITS))


def _encode_power_of_two(word: Expr) -> Expr:
    """Ties round up. Zero and negative numbers have no code, and become NaN."""
    half = 1 << _FRACTION_BITS - 1
    code = select(word < half + half // 2, 0, (word + half) >> _FRACTION_BITS)
    return select(equal(word, 0) | (word >= _INFINITY), 0xFF, code)
