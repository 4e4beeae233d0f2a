"""Rounds a matmul's activations to int8 by block, and packs its weights for the integer units.

Each 32-bit lane of the weights holds four successive bytes of one column. With 4-bit weights, the
low halves of those bytes are four successive values and the high halves the next four.
"""

from __future__ import annotations

from collections.abc import Sequence

from planish.backends.cpu.codegen.byte_dots import ByteUnit
from planish.backends.cpu.dots import BLOCK, BlockDot, BlockOperands
from planish.backends.cpu.passes.operands import Operands
from planish.backends.cpu.tile import Tile
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.reductions import Dot, Reduce, Roles, reduce
from planish.ir.scalar import Op
from planish.ir.terms import substitute
from planish.numerics import ranges
from planish.numerics.quantized_weights import Quantized
from planish.rewrite.rewriter import Rewriter

_LARGEST, _LEAST_SCALE = 127, 1e-36
_MEMBER = Index(-1, BLOCK)
"""Always the same index, so that matmuls with one input share its rounded copy."""


def packed(dot: Dot, roles: Roles, operands: Operands) -> Expr | None:
    """Return None unless the weights are integers that suit this processor's units."""
    weight, length = Quantized.of(dot.right), dot.extent
    if weight is None or weight.table or len(dot.over) != 1 or not isinstance(length, int):
        return None
    [depth], dtype = dot.over, weight.codes.value.dtype
    unit, shared = ByteUnit.of(operands.target, dtype), weight.block(depth)
    is_static = isinstance(dims.extent_of(dims.indices_in(dot.right.variables)), int)
    if unit is None or not is_static or length < BLOCK or (shared < length and shared % BLOCK):
        return None
    batch, rows, columns = roles
    matrices = [index for index in batch if index in dot.right.variables]
    [step] = dims.indices_in(dims.fresh_indices([length + -length % BLOCK]))
    lanes, vectors = operands.target.lanes(), unit.vectors(operands.target)

    def at(x: Expr, place: Dim) -> Expr:
        return expr.branch(expr.less(place, length), substitute(x, {depth: place}), 0)

    def in_panels(element: Expr, along: Dim, place: Dim, stored: DType) -> Expr:
        tile = Tile(1, vectors, lanes, stored, DType.float32)
        load = operands.panels(element, tile, [matrices, columns, dims.indices_in([along]), ()])
        return substitute(load, {along: place}) if isinstance(along, Index) else load

    def in_nibbles(x: Expr, run: Dim) -> Expr:
        """Two successive blocks' zero points share a byte, since decoding waits for memory."""
        [pair] = dims.fresh_indices([dims.ceildiv(length, 2 * run)])
        low, high = (expr.cast(at(x, (2 * pair + n) * run), DType.uint8) for n in (0, 1))
        both = in_panels(low | high << 4, pair, step // (2 * run), DType.uint8)
        return expr.cast(both, DType.int32) >> step // run % 2 * 4 & 15

    def parameter(x: Expr) -> Expr:
        if not x.reads_memory:
            return x
        [load], run = expr.loads_in(x)[:1], shared if depth in x.variables else step.extent
        stored = load.value.dtype
        if stored is DType.uint4 and depth in x.variables:
            return expr.cast(in_nibbles(load, run), DType.float32)
        [number] = dims.fresh_indices([dims.ceildiv(length, run)])
        is_slow = stored is DType.float16 and not operands.target.converts_float16
        stored = stored.compute if is_slow or stored.is_integer else stored
        place = step // run if isinstance(number, Index) else 0
        return expr.cast(in_panels(at(load, number * run), number, place, stored), DType.float32)

    # The unit takes the weights with this added, which the zero point takes off again.
    offset = unit.least - dtype.limits[0]
    per_word, mask = 32 // dtype.bits, (1 << dtype.bits) - 1
    [number] = dims.fresh_indices([step.extent // per_word])

    def shift_of(member: Dim) -> Dim:
        return member % 4 * 8 + member // 4 * 4

    def field(member: Dim) -> Expr:
        code = expr.cast(at(weight.codes, number * per_word + member), DType.int32) + offset
        return expr.bitcast(code & mask, DType.uint32) << shift_of(member)

    words = in_panels(reduce(Op.add, [per_word], field), number, step // per_word, DType.uint32)
    bits = expr.bitcast(words >> shift_of(step % per_word), DType.int32) & mask
    level = expr.cast(((bits - unit.least) & mask) + unit.least, DType.float32)
    scale, zero = parameter(weight.scale), parameter(weight.zero) + offset
    outer = [index for index in (*batch, *rows) if index in dot.left.variables]
    codes, unit_of_row, total = _rounded(operands.rewriter, at(dot.left, step), outer, step)
    left = expr.cast(codes, DType.float32) * unit_of_row
    parts = BlockOperands(codes, unit_of_row, total, words, scale, zero)
    return BlockDot((step,), left, (level - zero) * scale, parts, unit)


def _rounded(
    rewriter: Rewriter, x: Expr, rows: Sequence[Index], step: Index
) -> tuple[Expr, Expr, Expr]:
    """Return the int8 values at `step`, their block's scale, and that block's sum as rounded."""
    [block] = dims.fresh_indices([step.extent // BLOCK])
    member = substitute(x, {step: block * BLOCK + _MEMBER})
    peak = Reduce(Op.max, (_MEMBER,), abs(member))
    scale = rewriter.staged([*rows, block], expr.maximum(peak / _LARGEST, _LEAST_SCALE))
    whole = expr.apply(Op.rint, ranges.clamped(member * (1 / scale), -_LARGEST, _LARGEST))
    code = expr.cast(expr.cast(whole, DType.int32), DType.int8)
    codes = rewriter.staged([*rows, block, _MEMBER], code)
    total = expr.cast(Reduce(Op.add, (_MEMBER,), expr.cast(codes, DType.int32)), DType.float32)
    totals = rewriter.staged([*rows, block], total * scale)
    places: dict[Dim, Dim] = {_MEMBER: step % BLOCK}
    places |= {block: step // BLOCK} if isinstance(block, Index) else {}
    return substitute(codes, places), substitute(scale, places), substitute(totals, places)
