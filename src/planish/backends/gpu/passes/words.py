"""Packs quantised weights in 32-bit words, which a matmul dequantises in registers.

Neighbouring columns have neighbouring words. Four words make a span of depth, in which each holds
every fourth pair of values: just those that one thread gives to a matrix instruction. The operand
stays a plain expression, whose shifts become literals once a schedule fixes the field.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Const, Expr
from planish.ir.graph import Graph
from planish.ir.reductions import Dot, Roles
from planish.ir.terms import substitute
from planish.numerics import narrow
from planish.numerics.quantized_weights import Quantized, run_length
from planish.rewrite.experts import with_weights
from planish.rewrite.rewriter import Rewriter

_LEAST_RUN = 32
_WORD = DType.uint32
_FEWEST_SHARERS = 4
"""A scale for each shorter run of depth would take more memory than the weights."""


class PackedDot(Dot):
    """A `Dot` whose right operand is decoded from words that are laid out as `place_of` says."""

    def __init__(
        self, over: tuple[Index, ...], left: Expr, right: Expr, precision: DType, per_word: int
    ) -> None:
        super().__init__(over, left, right, precision)
        self.fields_per_word = per_word

    def rebind(self, over: Sequence[Index], children: Sequence[Any]) -> Expr:
        left, right = children
        return PackedDot(tuple(over), left, right, self.precision, self.fields_per_word)


def pack_quantized_weights(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)

    def packed(dot: Dot, roles: Roles) -> Expr | None:
        if dot.precision.bits <= 8 or len(dot.over) != 1 or not roles.columns:
            return None
        found = Quantized.of(dot.right)
        is_fixed = isinstance(dims.extent_of(dims.indices_in(dot.right.variables)), int)
        if found is None or not (is_fixed and dot.over[0] in found.codes.variables):
            return None
        return _Packer(rewriter, dot, found, roles).matmul()

    return rewriter.replace_anchors(
        Dot, lambda dot, axes: with_weights(rewriter, dot, axes, packed)
    )


def fields_in(dot: Dot) -> int:
    """Return how many values each word of the right operand holds, or 1 if it is not packed."""
    return dot.fields_per_word if isinstance(dot, PackedDot) else 1


def depth_multiple(fields: int) -> int:
    """Return what the depth is padded to. It is a whole number of spans."""
    return max(4 * fields, _LEAST_RUN)


def place_of(span: Dim, word: Dim, field: int, fields: int) -> Dim:
    """Return the step of depth that is in a field of one of a span's four words."""
    return span * 4 * fields + field // 2 * 8 + word * 2 + field % 2


class _Packer:
    def __init__(self, rewriter: Rewriter, dot: Dot, found: Quantized, roles: Roles) -> None:
        self.rewriter, self.dot, self.found, [self.old] = rewriter, dot, found, dot.over
        self.batch, _, self.columns = roles
        bits = found.codes.value.dtype.bits
        self.width = bits if bits in (2, 4) else 8
        self.fields = _WORD.bits // self.width
        unit = depth_multiple(self.fields)
        # With one unit, the index of a span would be simplified away.
        padded = max(dims.estimate(dims.ceildiv(self.old.extent, unit)), 2) * unit
        [self.depth] = dims.indices_in(dims.fresh_indices([padded]))

    def matmul(self) -> Expr:
        depth, found, span = self.depth, self.found, 4 * self.fields
        dtype = found.codes.value.dtype
        bits = narrow.to_bits(found.codes, dtype)
        # With their sign flipped, signed codes count up from the least.
        bits = bits ^ -dtype.limits[0] if dtype.kind == "int" else bits
        [number] = dims.fresh_indices([depth.extent // self.fields])
        places = (place_of(number // 4, number % 4, n, self.fields) for n in range(self.fields))
        fields = [
            expr.cast(self._at(bits, at), _WORD) << n * self.width for n, at in enumerate(places)
        ]
        which = depth // span * 4 + depth // 2 % 4
        word = self._stored(sum(fields[1:], fields[0]), _WORD, number, which)
        found = replace(found, zero=self._shared(found.zero), scale=self._shared(found.scale))
        steps = _steps(found, word, depth % span // 8 * 2 + depth % 2, self.width)
        left = self._at(self.dot.left, depth)
        if depth in found.scale.variables:
            return PackedDot((depth,), left, steps * found.scale, self.dot.precision, self.fields)
        return PackedDot((depth,), left, steps, self.dot.precision, self.fields) * found.scale

    def _at(self, x: Expr, depth: Dim) -> Expr:
        return expr.branch(expr.less(depth, self.old.extent), substitute(x, {self.old: depth}), 0)

    def _stored(self, x: Expr, dtype: DType, number: Dim, at: Dim) -> Expr:
        """Store `x`, and return the load of its element whose `number` is `at`."""
        order = [i for i in (*self.batch, number, *self.columns) if i in x.variables]
        value = self.rewriter.store(order, x, dtype)
        return expr.load(value, [at if i is number else i for i in order])

    def _shared(self, parameter: Expr) -> Expr:
        """Lay out a scale or a zero point as the words are."""
        if self.old not in parameter.variables:
            return parameter
        run = run_length(self.old, parameter)
        if run < _FEWEST_SHARERS:
            return self._at(parameter, self.depth)
        load = expr.loads_in(parameter)[0]
        [number] = dims.fresh_indices([dims.ceildiv(self.depth.extent, run)])
        element = self._at(load, number * run)
        stored = self._stored(element, load.value.dtype, number, self.depth // run)
        return expr.cast(stored, DType.float32)


def _steps(found: Quantized, word: Expr, field: Dim, width: int) -> Expr:
    """Return `level - zero`. Masks are quicker than a conversion from an integer."""
    dtype, mask = found.codes.value.dtype, expr.const((1 << width) - 1, _WORD)
    if dtype is DType.float4_e2m1fn:
        # In the low bits of a float32's exponent, and under its sign, a code is its level, scaled.
        on_top = expr.bitcast(word << 28 - field * width, DType.int32)
        tiny = expr.bitcast(on_top >> 6, _WORD) & 0x81C00000
        return found.less_zero(expr.bitcast(tiny, DType.float32) * 2.0**126)
    if dtype.is_float or found.table is not None:
        bits = expr.cast((word >> field * width) & mask, DType.uint8)
        return found.steps(narrow.from_bits(bits, dtype))
    # A code that lies in a float32's fraction needs no shift, if the exponent makes it count 1.
    # With ones above the codes, a single mask picks out both.
    in_half = 16 // width
    half, place = (word >> field // in_half * 16) | 0xFFFF0000, field % in_half * width
    exponent = expr.as_expr(150 - place, _WORD) << 23
    raised = expr.bitcast(half & (exponent | (mask << place)), DType.float32)
    base = expr.bitcast(exponent, DType.float32) - dtype.limits[0]
    if _is_small_and_whole(found.zero):
        return raised - (base + found.zero)
    return found.less_zero(raised - base)


def _is_small_and_whole(zero: Expr) -> bool:
    if isinstance(zero, Const):
        return zero.value in range(-256, 256)
    dtype = expr.loads_in(zero)[0].value.dtype
    return dtype.is_integer and dtype.bits <= 8
