"""Recognises weights that a model dequantises with arithmetic of its own, as GGUF loaders do.

Such a weight is `integer * scale + offset`, however it is spelled. It is rewritten in the form of
`numerics/quantized_weights.py`, with codes of the fewest bits that hold the integers, so that
`keep_weights_quantized` finds it. A cast on the way is left out only if its type is at least as
precise as that of the matmul's result.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from planish.ir import dims, expr
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Apply, Cast, Const, Expr, Load, Select, Value
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Dot
from planish.ir.scalar import Op
from planish.numerics.quantized_weights import Quantized
from planish.rewrite.rewriter import Rewriter

_ZERO, _ONE = expr.const(0, DType.float32), expr.const(1, DType.float32)
_FEWEST_SHARERS = 8
"""Codes that share a scale and an offset. With fewer, little memory would be saved."""
_LEAST_SCALE = 2.0**-60
"""As a share of the offset. The zero point is their quotient, which must stay finite."""


def recognise_affine_weights(graph: Graph) -> Graph:
    if not any(value.dtype.is_integer or value.dtype.bits <= 8 for value in graph.constants):
        return graph
    rewriter = _AffineWeightRewriter(graph)
    return rewriter.replace_maps(rewriter.recognised)


@dataclass(frozen=True)
class _Affine:
    integer: Expr
    scale: Expr = _ONE
    offset: Expr = _ZERO


class _AffineWeightRewriter(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._bounds: dict[Value, tuple[int, int]] = {}

    def recognised(self, node: Map) -> Map | None:
        dot = node.body
        if type(dot) is not Dot or len(dot.over) != 1 or dot.dtype is not DType.float32:
            return None
        dtype = node.output.dtype
        load = self._before_casts(dot.right, dtype)
        if node.output in self.weights or not (isinstance(load, Load) and self.is_weight(load)):
            return None
        known = Quantized.of(load, self.behind)
        producer = self.graph.producers.get(load.value)
        found = self._affine(producer.body, dtype) if isinstance(producer, Map) else None
        is_known = known and (
            not found or known.codes.value.dtype.bits <= self._bits(found.integer)
        )
        if found and not is_known and (weight := self._stored_as_codes(found, load.value)):
            load = Load(weight, load.index, load.mask)
        elif not known or Quantized.of(dot.right, self.behind):
            return None
        return replace(node, body=dot.rebuild([dot.left, load]))

    def _before_casts(self, x: Expr, dtype: DType) -> Expr:
        """Follow a load back through views, and through casts that are as precise as `dtype`."""
        inner = self.behind(x)
        if isinstance(inner, Cast) and _is_as_precise(inner, dtype):
            inner = inner.operand
        return self._before_casts(inner, dtype) if isinstance(inner, Load) and inner is not x else x

    def _affine(self, x: Expr, dtype: DType) -> _Affine | None:
        if isinstance(x, Cast) and x.to.bits >= 16 and x.dtype is DType.float32:
            if x.operand.dtype.is_integer:
                return _Affine(x.operand)
            return self._affine(x.operand, dtype) if _is_as_precise(x, dtype) else None
        if isinstance(x, Load):
            return None if (inner := self.behind(x)) is x else self._affine(inner, dtype)
        if not (isinstance(x, Apply) and x.op in (Op.mul, Op.add, Op.sub)):
            return None
        varying, shared = sorted(x.operands, key=lambda y: -_count_of(y))
        found = self._affine(varying, dtype)
        if found is None or (x.op is Op.sub and shared is x.operands[0]):
            return None
        if x.op is Op.mul:
            offset = _ZERO if found.offset is _ZERO else found.offset * shared
            return _Affine(found.integer, found.scale * shared, offset)
        return replace(found, offset=expr.apply(x.op, found.offset, shared))

    def _stored_as_codes(self, found: _Affine, weight: Value) -> Value | None:
        axes, bits = dims.axes(weight.shape), self._bits(found.integer)
        varying = found.scale.variables | found.offset.variables
        blocks = [axis for axis in dims.indices_in(axes) if axis in varying]
        if bits > 8 or not dims.at_most(dims.extent_of(blocks) * _FEWEST_SHARERS, weight.size):
            return None
        least = self._bounds_of(found.integer)[0]
        code = expr.cast(found.integer, DType.int64) - least
        scale, zero = found.scale, expr.as_expr(-least, DType.float32)
        if found.offset is not _ZERO:
            # A block with no scale to speak of is its offset alone.
            is_flat = abs(scale) <= abs(found.offset) * _LEAST_SCALE
            code, scale = expr.select(is_flat, 0, code), expr.select(is_flat, 1, scale)
            zero = self.staged(blocks, expr.select(is_flat, 0, zero) - found.offset / scale)
        dtype = DType[f"uint{bits}"]
        codes = Load(self.store(axes, expr.cast(code, dtype), dtype), axes, TRUE)
        stored = Quantized(codes, zero=zero, scale=self.staged(blocks, scale))
        return self.store(axes, stored.element, DType.float32)

    def _bits(self, integer: Expr) -> int:
        least, greatest = self._bounds_of(integer)
        return next(bits for bits in (4, 8, 64) if greatest - least < 1 << bits)

    def _bounds_of(self, x: Expr) -> tuple[int, int]:
        if x.dtype is DType.bool:
            return 0, 1
        stored = x.value.dtype if isinstance(x, Load) else x.to if isinstance(x, Cast) else x.dtype
        low, high = stored.limits
        found = self._bounds_from_operands(x)
        return found if found and low <= found[0] and found[1] <= high else (low, high)

    def _bounds_from_operands(self, x: Expr) -> tuple[int, int] | None:
        match x:
            case Const():
                return x.value, x.value
            case Load() if isinstance(producer := self.graph.producers.get(x.value), Map):
                if x.value not in self._bounds:
                    self._bounds[x.value] = self._bounds_of(producer.body)
                low, high = self._bounds[x.value]
                return (low, high) if x.mask is TRUE else (min(low, 0), max(high, 0))
            case Cast() if not x.operand.dtype.is_float:
                return self._bounds_of(x.operand)
            case Select():
                (a, b), (c, d) = map(self._bounds_of, (x.then, x.otherwise))
                return min(a, c), max(b, d)
            case Apply(operands=(left, right)):
                return _combined(x.op, *self._bounds_of(left), *self._bounds_of(right))
        return None


def _combined(op: Op, a: int, b: int, c: int, d: int) -> tuple[int, int] | None:
    """Return the bounds of an operation on integers from `a` to `b` and from `c` to `d`."""
    if op in (Op.add, Op.sub):
        return (a + c, b + d) if op is Op.add else (a - d, b - c)
    if op is Op.and_ and max(a, c) >= 0:
        return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
    if min(a, c) < 0:
        return None
    if op in (Op.or_, Op.xor):
        return 0, (1 << max(b, d).bit_length()) - 1
    if op is Op.shr:
        return 0, b >> c
    return (0, b << d) if op is Op.shl and d < 64 else None


def _is_as_precise(cast: Cast, dtype: DType) -> bool:
    if not (cast.operand.dtype.is_float and cast.to.is_float and cast.to.bits >= 16):
        return False
    return dtype.is_float and bool(cast.to.info.nmant >= dtype.info.nmant)


def _count_of(x: Expr) -> int:
    """Return about how many elements an operand has."""
    return max((dims.estimate(load.value.size) for load in expr.loads_in(x)), default=0)
