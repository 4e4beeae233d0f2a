"""Recognises matmuls whose operands are both 8-bit, and makes each a `Dot` of the 8-bit values.

That covers integer operators, and float ones between dequantisations, whose scales move to the
epilogue. Integers are summed in int32, and float8 in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from planish.ir import dims, expr
from planish.ir.dims import Index
from planish.ir.dtypes import FLOAT8, DType
from planish.ir.expr import TRUE, Apply, Cast, Const, Expr, Load
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Dot, Reduce, Reduction
from planish.ir.scalar import Op
from planish.numerics.integer_operands import NOTHING, Steps
from planish.rewrite.rewriter import Rewriter

_INTEGER_TYPES = (DType.int8, DType.uint8)
_LONGEST_SUM = 2**31 // 255**2
"""An integer operator may wrap, but a float one must not."""
_MOST_STEPS_FROM_CODES = 8


def recognise_quantized_matmuls(graph: Graph) -> Graph:
    types = {value.dtype for node in graph.nodes for value in node.inputs}
    if not any(dtype.compute in _INTEGER_TYPES or dtype in FLOAT8 for dtype in types):
        return graph
    rewriter = _QuantizedMatmulRewriter(graph)
    return rewriter.replace_maps(rewriter.recognised)


class _QuantizedMatmulRewriter(Rewriter):
    def behind(self, x: Expr) -> Expr:
        return x if _is_float8(x) else super().behind(x)

    def recognised(self, node: Map) -> Map:
        match body := node.body:
            case Dot() if body.dtype.is_float:
                factors = body.children
            case Reduce(op=Op.add, body=Apply(op=Op.mul), dtype=DType.int32):
                factors = body.body.children
            case _:
                return node
        left, right = (self._dequantised(factor, body.over) for factor in factors)
        if left is None or right is None or (sums := _dot_of(body, left[0], right[0])) is None:
            return node
        if not body.dtype.is_float:
            return replace(node, body=sums)
        scale = left[1] * right[1]
        if scale.reads_memory and self.is_weight(scale):
            axes = [axis for axis in dims.indices_in(node.axes) if axis in scale.variables]
            scale = self.staged(axes, scale)
        total = self.staged(node.axes, sums)
        return replace(node, body=expr.cast(total, body.dtype) * scale)

    def _dequantised(self, x: Expr, over: Sequence[Index]) -> tuple[Steps, Expr] | None:
        """Return the steps and the scale whose product is `x`."""
        inside: Expr = TRUE
        scale: Expr = expr.const(1, x.dtype)
        for _ in range(_MOST_STEPS_FROM_CODES):
            if isinstance(x, Load):
                inside &= x.mask
                x = self.behind(Load(x.value, x.index, TRUE))
            elif isinstance(x, Apply) and x.op is Op.mul and x.dtype.is_float:
                factor, x = sorted(x.operands, key=lambda y: not y.variables.isdisjoint(over))
                scale *= factor
        offset = NOTHING
        if isinstance(x, Apply) and x.op is Op.sub:
            x, offset = map(self.behind, x.operands)
        if _is_float8(x):
            codes, zero = x, NOTHING if offset in (NOTHING, expr.const(0, x.dtype)) else None
        elif _is_widened_code(x):
            codes, zero = x.children[0], _zero_point(offset, x.children[0].dtype)
        else:
            return None
        varying = {*over, *dims.indices_in(inside.variables)}
        if zero is None or scale.loops or not varying.isdisjoint(zero.variables | scale.variables):
            return None
        return Steps(expr.only_if(inside, codes), zero, inside), scale


def _dot_of(original: Reduction, left: Steps, right: Steps) -> Dot | None:
    codes = left.codes, right.codes
    types = {x.value.dtype for x in codes if isinstance(x, Load)}
    if all(x.dtype.is_float for x in codes):
        return Dot(original.over, *codes, types.pop() if len(types) == 1 else DType.float16)
    may_wrap = original.dtype.is_float and not dims.at_most(original.extent, _LONGEST_SUM)
    if may_wrap or any(x.dtype.is_float for x in codes):
        return None
    return Dot(original.over, left.as_type(), right.as_type(), DType.int8)


def _is_float8(x: Expr) -> bool:
    return isinstance(x, Load) and x.value.dtype in FLOAT8


def _is_widened_code(x: Expr) -> bool:
    is_exact = isinstance(x, Cast) and x.to.bits >= 16
    return is_exact and isinstance(x.children[0], Load) and x.children[0].dtype in _INTEGER_TYPES


def _zero_point(x: Expr, dtype: DType) -> Expr | None:
    """Return `x` as an int32, if it is sure to be a code of this type."""
    if isinstance(x, Const):
        low, high = dtype.limits
        return expr.cast(x, DType.int32) if x.value in range(low, high + 1) else None
    is_code = isinstance(x, Cast) and x.to.bits >= 16 and x.operand.dtype is dtype
    return expr.cast(x.children[0], DType.int32) if is_code and not x.loops else None
