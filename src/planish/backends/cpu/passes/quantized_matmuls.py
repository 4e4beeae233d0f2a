"""Packs the quantised weights of a matmul whose activations are floats.

A strip is one vector's worth of columns. Each lane of a vector of 32-bit words holds several
successive quantised values of its column, so one shift extracts a row of the strip.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from planish.backends.cpu.codegen.permutes import TABLE_SIZE, can_permute
from planish.backends.cpu.dots import Packing, UnpackingDot
from planish.backends.cpu.passes.operands import Operands
from planish.backends.cpu.tile import Tile
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Cast, Const, Expr, Load
from planish.ir.reductions import Dot, Roles, reduce
from planish.ir.scalar import Op
from planish.ir.terms import substitute, variables_of
from planish.numerics import narrow
from planish.numerics.quantized_weights import Quantized

_WORD = DType.uint32
_HALF_WORD = 16
_LONGEST_RUN = 32
_FRACTION_BITS, _EXPONENT_BITS = 23, 0x7F800000
_EXPONENT_OF_ONES = 150
"""That of the floats whose last bit is worth 1."""


def packed(dot: Dot, roles: Roles, operands: Operands) -> Expr | None:
    """Return None unless the right operand, which is a weight, is quantised."""
    weight = Quantized.of(dot.right)
    if weight is None or len(dot.over) != 1 or not isinstance(dot.extent, int):
        return None
    is_static = isinstance(dims.extent_of(dims.indices_in(dot.right.variables)), int)
    return _Packer(dot, weight, roles, operands).matmul() if is_static else None


class _Packer:
    def __init__(self, dot: Dot, weight: Quantized, roles: Roles, operands: Operands) -> None:
        self.dot, self.weight, self.operands = dot, weight, operands
        self.batch, self.rows, self.columns = roles
        [self.depth] = dot.over
        self.length, self.block = dims.estimate(dot.extent), weight.block(self.depth)
        self.type = weight.codes.value.dtype
        self.bits = 1 << (self.type.bits - 1).bit_length()
        self.per_word = _WORD.bits // self.bits
        run = _LONGEST_RUN if self.block >= self.length else math.gcd(self.block, _LONGEST_RUN)
        self.is_shared = run >= self.per_word
        self.run = run if self.is_shared else _LONGEST_RUN
        [self.step] = dims.indices_in(dims.fresh_indices([self.length + -self.length % self.run]))
        self.in_strips = True

    def matmul(self) -> Expr:
        left = substitute(self.dot.left, {self.depth: self.step})
        outer = [index for index in (*self.batch, *self.rows) if index in left.variables]
        if self.step.extent != self.length:
            filled = expr.branch(expr.less(self.step, self.length), left, 0)
            left = self.operands.rewriter.staged([*outer, self.step], filled)
        left, over = self.operands.readable(left, [self.step], outer)
        scale = self._parameter(self.weight.scale)
        right = self._steps() * scale
        is_scaled = not (isinstance(scale, Const) and scale.value == 1)
        packing = Packing(self.run, self.is_shared and is_scaled, self.in_strips)
        return UnpackingDot(tuple(over), left, right, self.dot.precision, packing)

    def _strips(self, element: Expr, along: Sequence[Dim], dtype: DType) -> Expr:
        """Store an element for each column and each value of the indices `along`."""
        strip = Tile(1, 1, self.operands.target.lanes(), dtype, DType.float32)
        matrices = [index for index in self.batch if index in self.dot.right.variables]
        indices = [matrices, self.columns, dims.indices_in(along), ()]
        return self.operands.panels(element, strip, indices)

    def _word(self) -> Expr:
        """Return the word that holds a step's code."""
        [number] = dims.fresh_indices([self.step.extent // self.per_word])

        def field(place: Dim) -> Expr:
            at = number * self.per_word + place
            code = substitute(self.weight.codes, {self.depth: at})
            bits = narrow.to_bits(expr.branch(expr.less(at, self.length), code, 0), self.type)
            return expr.cast(bits, _WORD) << place * self.bits

        word = reduce(Op.add, [self.per_word], field)
        stored = self._strips(word, [number], _WORD)
        return _at(stored, number, self.step // self.per_word)

    def _steps(self) -> Expr:
        """Return `level - zero`, in the fewest instructions."""
        word, shift = self._word(), self.step % self.per_word * self.bits
        weight, target = self.weight, self.operands.target
        is_whole_number = self.type.is_integer and weight.table is None
        is_one_permute = target.lanes() >= TABLE_SIZE and not weight.zero.variables
        is_quicker = is_one_permute or not is_whole_number
        if 1 << self.bits <= TABLE_SIZE and can_permute(target) and is_quicker:
            return self._looked_up(word >> shift)
        weight = replace(weight, zero=self._parameter(weight.zero))
        if is_whole_number:
            return self._whole_steps(word, shift, weight.zero)
        field = (word >> shift) & (1 << self.bits) - 1
        return weight.steps(narrow.from_bits(field, self.type) if self.type.is_float else field)

    def _whole_steps(self, word: Expr, shift: Dim, zero: Expr) -> Expr:
        """One mask leaves a code in the fraction of a float, under an exponent that makes it count
        in ones. One subtraction, which is exact, takes off that power of two and the zero point."""
        place = dims.mod(shift, _HALF_WORD)
        exponent = expr.as_expr(_EXPONENT_OF_ONES - place, _WORD) << _FRACTION_BITS
        mask = exponent | expr.const((1 << self.bits) - 1, _WORD) << place
        is_signed = self.type.kind == "int"
        if is_signed:  # Flipping its sign bit makes a code count from its least value.
            word ^= sum(1 << top for top in range(self.bits - 1, _WORD.bits, self.bits))
        half = (word >> shift - place) | _EXPONENT_BITS
        raised = expr.bitcast(half & mask, DType.float32)
        offset = expr.bitcast(exponent, DType.float32) + (is_signed << self.bits - 1)
        return raised - (offset + zero) if _is_small_integer(zero) else raised - offset - zero

    def _looked_up(self, field: Expr) -> Expr:
        """A zero point that serves all the weights goes into the table."""
        weight, [entry] = self.weight, dims.fresh_indices([TABLE_SIZE])
        code = narrow.from_bits(expr.as_expr(entry % (1 << self.bits), DType.uint8), self.type)
        is_uniform = not weight.zero.variables
        level = (weight if is_uniform else Quantized(weight.codes, weight.table)).steps(code)
        table = self.operands.rewriter.store([entry], level, DType.float32)
        found = expr.load(table, [expr.computed(field & TABLE_SIZE - 1, TABLE_SIZE)])
        return found if is_uniform else found - self._parameter(weight.zero)

    def _parameter(self, x: Expr) -> Expr:
        """Lay out a scale or a zero point in strips, unless that would repeat it."""
        if isinstance(x, Cast):
            return expr.cast(self._parameter(x.operand), x.to)
        inside = {self.depth: dims.minimum(self.step, self.length - 1)}
        if not isinstance(x, Load) or x.variables.isdisjoint(self.columns):
            is_whole = self.is_shared and self.block > 1
            return substitute(x, {self.depth: self.step} if is_whole else inside)
        dtype = x.value.dtype
        is_slow = dtype is DType.float16 and not self.operands.target.converts_float16
        dtype = dtype.compute if is_slow or dtype.is_integer else dtype
        if self.block > 1:
            [number] = dims.fresh_indices([dims.ceildiv(self.length, self.block)])
            stored = self._strips(substitute(x, {self.depth: number * self.block}), [number], dtype)
            return _at(
                stored, number, (self.step if self.is_shared else inside[self.depth]) // self.block
            )
        *others, last = x.index
        if isinstance(last, expr.Computed) and self.depth not in variables_of(*others):
            [group] = dims.fresh_indices([x.value.shape[-1]])
            stored = self._strips(expr.load(x.value, [*others, group]), [group], dtype)
            return _at(stored, group, substitute(last, inside))
        self.in_strips = False
        return substitute(x, inside)


def _at(stored: Expr, index: Dim, place: Dim) -> Expr:
    return substitute(stored, {index: place}) if isinstance(index, Index) else stored


def _is_small_integer(x: Expr) -> bool:
    if isinstance(x, Const):
        return x.value in range(-128, 256)
    return isinstance(x, Cast) and x.operand.dtype in (DType.int8, DType.uint8)
