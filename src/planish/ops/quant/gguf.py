"""The block formats of GGUF files, other than those that index a large codebook.

Each format is a function from a block and a position in it to that element's value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from planish.errors import ModelError
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ops.builder import Tensor
from planish.ops.checks import choice
from planish.ops.core.views import reshape

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Block:
    """Reads little-endian fields; integers come back as int32."""

    rows: Tensor
    number: Dim

    def byte(self, at: Dim) -> Expr:
        return expr.cast(self.rows[self.number, at], DType.int32)

    def signed(self, at: Dim) -> Expr:
        return (self.byte(at) << 24) >> 24

    def word(self, at: int, size: int) -> Expr:
        return self.byte(at) if size == 1 else self.byte(at) | (self.word(at + 1, size - 1) << 8)

    def half(self, at: int) -> Expr:
        word = self.word(at, 2)
        special = expr.select(expr.equal(word & 0x3FF, 0), _float(math.inf), math.nan)
        size = expr.select((word & 0x7FFF) >= 0x7C00, special, _minifloat(word & 0x7FFF, 10, 15))
        return expr.select(word >= 0x8000, -size, size)

    def field(self, at: int, bits: int, run: int, i: Dim) -> Expr:
        """Fields fill the lowest bits of `run` bytes, then their next bits, and so on."""
        planes = 8 // bits
        byte = self.byte(at + i // (run * planes) * run + i % run)
        return (byte >> (i // run % planes * bits)) & ((1 << bits) - 1)

    def look_up(self, table: Sequence[int], code: Expr) -> Expr:
        return self.rows.graph.constant(table, DType.float32)[expr.computed(code, len(table))]


def _float(x: Expr | float) -> Expr:
    return expr.cast(expr.as_expr(x, DType.float32), DType.float32)


def _minifloat(code: Expr, fraction_bits: int, bias: int) -> Expr:
    normal = expr.bitcast((code << (23 - fraction_bits)) + ((127 - bias) << 23), DType.float32)
    subnormal = _float(code) * 2.0 ** (1 - bias - fraction_bits)
    return expr.select(code < (1 << fraction_bits), subnormal, normal)


def _plain(bits: int, has_minimum: bool, block: _Block, i: Dim) -> Expr:
    start = 4 if has_minimum else 2
    if bits == 4:
        code = block.field(start, 4, 16, i)
    else:
        code = block.field(start + 4, 4, 16, i) | (block.field(start, 1, 1, i) << 4)
    if has_minimum:
        return block.half(0) * _float(code) + block.half(2)
    return block.half(0) * _float(code - (1 << bits - 1))


def _q8(start: int, block: _Block, i: Dim) -> Expr:
    return block.half(0) * _float(block.signed(start + i))


def _q8_k(block: _Block, i: Dim) -> Expr:
    return expr.bitcast(block.word(0, 4), DType.float32) * _float(block.signed(4 + i))


def _q2_k(block: _Block, i: Dim) -> Expr:
    pair = block.byte(i // 16)
    step, minimum = block.half(80) * _float(pair & 15), block.half(82) * _float(pair >> 4)
    return step * _float(block.field(16, 2, 32, i)) - minimum


def _q3_k(block: _Block, i: Dim) -> Expr:
    scale = block.field(96, 4, 8, i // 16) | (block.field(104, 2, 4, i // 16) << 4)
    code = block.field(32, 2, 32, i) | (block.field(0, 1, 32, i) << 2)
    return block.half(108) * _float(scale - 32) * _float(code - 4)


def _q4_k(fifth_bit: bool, block: _Block, i: Dim) -> Expr:
    def six_bits(which: int) -> Expr:
        """The first four groups have a byte each; the others' high bits fill those bytes up."""
        own = block.byte(4 + 4 * which + i // 32 % 4)
        shared = (block.byte(12 + i // 32 % 4) >> (4 * which)) & 15
        return _float(expr.select(expr.less(i, 128), own & 63, shared | ((own >> 6) << 4)))

    code = block.field(48 if fifth_bit else 16, 4, 32, i)
    if fifth_bit:
        code |= block.field(16, 1, 32, i) << 4
    return block.half(0) * six_bits(0) * _float(code) - block.half(2) * six_bits(1)


def _q6_k(block: _Block, i: Dim) -> Expr:
    code = block.field(0, 4, 64, i) | (block.field(128, 2, 32, i) << 4)
    return block.half(208) * _float(block.signed(192 + i // 16)) * _float(code - 32)


def _iq4_nl(block: _Block, i: Dim) -> Expr:
    return block.half(0) * block.look_up(_NONLINEAR, block.field(2, 4, 16, i))


def _iq4_xs(block: _Block, i: Dim) -> Expr:
    scale = block.field(4, 4, 1, i // 32) | (block.field(2, 2, 1, i // 32) << 4)
    return block.half(0) * _float(scale - 32) * block.look_up(_NONLINEAR, block.field(8, 4, 16, i))


def _tq1_0(block: _Block, i: Dim) -> Expr:
    """A byte is a fraction of 256 whose digits in base 3 are the codes."""
    code = expr.as_expr(0, DType.int32)
    for first, at, run in ((0, 0, 32), (160, 32, 16), (240, 48, 4)):
        shifted = block.byte(at + (i - first) % run)
        for plane in range(1, 5):
            shifted = expr.select(expr.at_most(first + plane * run, i), shifted * 3, shifted)
        code = expr.select(expr.at_most(first, i), ((shifted & 255) * 3) >> 8, code)
    return block.half(52) * _float(code - 1)


def _tq2_0(block: _Block, i: Dim) -> Expr:
    return block.half(64) * _float(block.field(0, 2, 32, i) - 1)


def _mxfp4(block: _Block, i: Dim) -> Expr:
    exponent = block.byte(0)
    bits = expr.select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    return expr.bitcast(bits, DType.float32) * block.look_up(_TWICE_E2M1, block.field(1, 4, 16, i))


def _nvfp4(block: _Block, i: Dim) -> Expr:
    code = block.byte(i // 16)
    scale = expr.select(expr.equal(code, 127), 0, _minifloat(code & 127, 3, 8))
    return scale * block.look_up(_TWICE_E2M1, block.field(4, 4, 8, i))


def _q1_0(block: _Block, i: Dim) -> Expr:
    return block.half(0) * _float(block.field(2, 1, 1, i) * 2 - 1)


def _q2_0(block: _Block, i: Dim) -> Expr:
    return block.half(0) * _float(block.field(2, 2, 1, i) - 1)


_FORMATS: dict[str, tuple[int, int, Callable[[_Block, Dim], Expr]]] = {
    # The elements and the bytes of a block.
    "q1_0": (128, 18, _q1_0),
    "q2_0": (64, 18, _q2_0),
    "q4_0": (32, 18, partial(_plain, 4, False)),
    "q4_1": (32, 20, partial(_plain, 4, True)),
    "q5_0": (32, 22, partial(_plain, 5, False)),
    "q5_1": (32, 24, partial(_plain, 5, True)),
    "q8_0": (32, 34, partial(_q8, 2)),
    "q8_1": (32, 36, partial(_q8, 4)),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, partial(_q4_k, False)),
    "q5_k": (256, 176, partial(_q4_k, True)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, _q8_k),
    "iq4_nl": (32, 18, _iq4_nl),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, _tq2_0),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}


def dequantize(payload: Tensor, form: str, shape: Sequence[int], dtype: DType) -> Tensor:
    """Decode the bytes of a tensor whose rows are whole blocks."""
    length, size, element = choice("GGUF format", form, _FORMATS)
    if payload.dtype is not DType.uint8:
        raise ModelError(f"packed blocks must be uint8, not {payload.dtype}")
    if not shape or min(shape) < 0 or shape[-1] % length:
        raise ModelError(f"shape {list(shape)} is not made of rows of blocks of {length}")
    count = dims.product(shape) // length
    rows = reshape(payload, (count, size))
    blocks = payload.graph.map(
        (count, length), dtype, lambda number, i: expr.cast(element(_Block(rows, number), i), dtype)
    )
    return reshape(blocks, shape)
