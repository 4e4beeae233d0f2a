"""Broadcasting, and operators that work element by element."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from planish.errors import ModelError
from planish.ir import dims, expr
from planish.ir.dims import Dim, Shape
from planish.ir.dtypes import DType
from planish.ir.expr import Const, Expr, Fault, Operand
from planish.ir.scalar import COMPARISONS, TRANSCENDENTALS, Op
from planish.numerics import narrow
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import as_shape, common_dtype, float_dtype, only_element, simpler

_DEEPEST_FORMULA = 4
_CANNOT_BROADCAST = "shapes {} and {} do not broadcast"

_KINDS: dict[Op, tuple[str, ...]] = {
    **dict.fromkeys([*TRANSCENDENTALS, Op.sqrt, Op.floor, Op.ceil, Op.trunc, Op.rint], ("float",)),
    **dict.fromkeys([Op.neg, Op.abs, Op.add, Op.sub, Op.mul], ("float", "int", "uint")),
    **dict.fromkeys([Op.not_, Op.and_, Op.or_, Op.xor], ("bool", "int", "uint")),
    **dict.fromkeys([Op.shl, Op.shr], ("int", "uint")),
}
"""The kinds of element that an operation takes, where that is not all of them."""


def broadcast_shapes(graph: Builder, *shapes: Sequence[Dim]) -> Shape:
    result: Shape = ()
    for shape in map(tuple, shapes):
        rank = max(len(result), len(shape))
        pairs = zip(_with_rank(result, rank), _with_rank(shape, rank), strict=True)
        result = tuple(_broadcast_size(graph, a, b, result, shape) for a, b in pairs)
    return result


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _broadcast_size(graph: Builder, a: Dim, b: Dim, *shapes: Shape) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    same = graph.decide(_equal(a, b), likely=True)
    if same:
        return simpler(a, b)
    for one, other in ((a, b), (b, a)):
        if same is not None and graph.decide(expr.equal(one, 1), likely=True):
            return other
    fits = _equal(a, b) | expr.equal(a, 1) | expr.equal(b, 1)
    graph.require(fits, _CANNOT_BROADCAST, *shapes)
    if isinstance(a, int) or isinstance(b, int):
        return simpler(a, b)
    return _broadcast_at_run_time(graph, a, b)


def _broadcast_at_run_time(graph: Builder, a: Dim, b: Dim) -> Dim:
    of_a, of_b = (graph.broadcasts.get(size, frozenset([size])) for size in (a, b))
    if of_a >= of_b or of_b >= of_a:
        return a if of_a >= of_b else b
    if len(of_a) == len(of_b) == 1 and max(map(dims.depth_of, (a, b))) <= _DEEPEST_FORMULA:
        size = dims.maximum(a, b) * dims.minimum(dims.minimum(a, b), 1)
    else:  # A formula of formulas would double in length with every layer.
        either = graph.map((), DType.int64, lambda: expr.select(expr.equal(a, 1), b, a))
        [size] = graph.sizes(either, signed=False)
    graph.broadcasts.setdefault(size, of_a | of_b)
    return size


def _equal(a: Dim, b: Dim) -> Expr:
    """A canonical equality, so that both orders share one guard."""
    return expr.equal(*sorted((a, b), key=str))


def broadcast_index(graph: Builder, shape: Shape, index: Sequence[Dim], full: Shape) -> Shape:
    """Return where a tensor of `shape`, broadcast to `full`, holds the element at `index`."""

    def along(i: Dim, size: Dim, full_size: Dim) -> Dim:
        if size == 1:
            return 0
        same = graph.decide(_equal(size, full_size), likely=True)
        if same:
            return i
        if same is not None and graph.decide(expr.equal(size, 1), likely=True):
            return 0
        return dims.minimum(i, size - 1)

    skipped = len(full) - len(shape)
    return tuple(map(along, index[skipped:], shape, full[skipped:]))


def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Broadcast one way: `shape` is the result's."""
    graph, full = x.graph, tuple(shape)
    if x.shape == full:
        return x
    if x.rank > len(full):
        raise ModelError(f"shape {list(x.shape)} does not broadcast to {list(full)}")
    for size, wanted in zip(reversed(x.shape), reversed(full), strict=False):
        fits = _equal(size, wanted) | expr.equal(size, 1)
        graph.require(fits, "shape {} does not broadcast to {}", x.shape, full)
    return graph.map(full, x.dtype, lambda *i: x[broadcast_index(graph, x.shape, i, full)])


def expand(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Broadcast both ways."""
    return broadcast_to(x, broadcast_shapes(x.graph, x.shape, as_shape(x.graph, shape)))


def pointwise(
    function: Callable[..., Operand], *operands: Tensor, dtype: DType | None = None
) -> Tensor:
    """Broadcast the operands and apply a scalar function. Without `dtype` they share one type."""
    graph = operands[0].graph
    shape = broadcast_shapes(graph, *(x.shape for x in operands))

    def element(*index: Dim) -> Operand:
        return function(*(x[broadcast_index(graph, x.shape, index, shape)] for x in operands))

    return graph.map(shape, dtype or common_dtype(*operands), element)


def apply(op: Op, *operands: Tensor) -> Tensor:
    """Apply one scalar operation. For `div`, `rem` and `pow`, see the functions below."""
    dtype = common_dtype(*operands)
    if dtype.kind not in _KINDS.get(op, (dtype.kind,)):
        raise ModelError(f"{op.strip('_')} does not take {dtype}")
    result = DType.bool if op in COMPARISONS else dtype
    return pointwise(lambda *x: expr.apply(op, *x), *operands, dtype=result)


def combine(op: Op, operands: Sequence[Tensor]) -> Tensor:
    """Apply a binary operation across any number of operands."""
    if not operands:
        raise ModelError("there must be at least one operand")
    dtype = common_dtype(*operands)
    if len(operands) > 2:
        operands = [cast(x, dtype.compute) for x in operands]
    return cast(functools.reduce(functools.partial(apply, op), operands), dtype)


def average(operands: Sequence[Tensor]) -> Tensor:
    dtype = float_dtype(*operands)
    total = combine(Op.add, [cast(x, dtype.compute) for x in operands])
    return pointwise(lambda a: a / len(operands), total, dtype=dtype)


def clip(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    """The bounds are scalars; if they cross, `high` wins."""
    for op, bound in ((Op.max, low), (Op.min, high)):
        if bound is not None:
            common_dtype(x, bound)
            x = pointwise(lambda a: expr.apply(op, a, only_element(bound)), x)
    return x


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else pointwise(lambda a: expr.cast(a, dtype), x, dtype=dtype)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """Read the bits of each element as another type of the same width.

    A NaN of fewer than 32 bits may lose its payload.
    """
    widths = {8 if each is DType.bool else each.bits for each in (x.dtype, dtype)}
    if len(widths) > 1:
        raise ModelError(f"cannot read the bits of {x.dtype} as {dtype}")
    return pointwise(lambda a: narrow.from_bits(narrow.to_bits(a, x.dtype), dtype), x, dtype=dtype)


def where(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    if condition.dtype is not DType.bool:
        raise ModelError(f"a condition must be bool, not {condition.dtype}")
    return pointwise(expr.select, condition, then, otherwise, dtype=common_dtype(then, otherwise))


def same_value(a: Expr, b: Expr) -> Expr:
    """Like `equal`, but a NaN is the same as another."""
    return (
        expr.equal(a, b) | (expr.is_nan(a) & expr.is_nan(b))
        if a.dtype.is_float
        else expr.equal(a, b)
    )


def _checked_divisor(divisor: Expr, result: Expr) -> Expr:
    # Sizes are exempt: a tensor with no elements may well have a size divided by zero.
    if divisor.dtype.is_float or isinstance(divisor, expr.Position):
        return result
    return expr.check(~expr.equal(divisor, 0), result, Fault.integer_division_by_zero)


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers truncate."""
    return pointwise(lambda x, y: _checked_divisor(y, x / y), a, b)


def remainder(a: Tensor, b: Tensor, *, floored: bool) -> Tensor:
    """The result has the divisor's sign if `floored`, as in Python, and else the dividend's."""

    function = floored_remainder if floored else functools.partial(expr.apply, Op.rem)
    return pointwise(lambda x, y: _checked_divisor(y, function(x, y)), a, b)


def floored_remainder(x: Expr, y: Expr) -> Expr:
    dividend, divisor = expr.as_dim(x), expr.as_dim(y)
    if dividend is not None and divisor is not None and dims.is_nonnegative(divisor):
        return expr.position(dims.mod(dividend, divisor))
    rest = expr.apply(Op.rem, x, y)
    if x.dtype.kind == "uint":
        return rest
    if x.dtype.is_float:
        rest = expr.select(
            expr.equal(rest, 0), expr.select(y < 0, expr.const(-0.0, x.dtype), 0), rest
        )
    return expr.select(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)


def shift(op: Op, x: Tensor, count: Tensor) -> Tensor:
    """A negative count, like one that is too large, shifts every bit out."""
    if count.dtype.kind == "int":
        count = pointwise(lambda n: expr.select(n < 0, count.dtype.bits, n), count)
    return apply(op, x, count)


def sign(x: Tensor) -> Tensor:
    return pointwise(lambda a: expr.select(a > 0, 1, expr.select(a < 0, -1, a)), x)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """The result has the base's type."""
    return pointwise(_power, base, exponent, dtype=base.dtype)


def _power(x: Expr, y: Expr) -> Expr:
    if isinstance(y, Const) and y.value in (1, 2, 3):
        return {1: x, 2: x * x, 3: x * x * x}[y.value]
    if x.dtype.is_float and _is_exact_as(y, x.dtype):
        return expr.apply(Op.pow, x, expr.cast(y, x.dtype))
    if x.dtype.is_float or y.dtype.is_float:
        wide = DType.float64
        return expr.cast(expr.apply(Op.pow, expr.cast(x, wide), expr.cast(y, wide)), x.dtype)
    return _integer_power(x, expr.cast(y, DType.int64))


def _is_exact_as(x: Expr, dtype: DType) -> bool:
    """A rounded exponent may turn from odd to even, or from a fraction to a whole number."""
    if isinstance(x, Const):
        return expr.cast(expr.cast(x, dtype), x.dtype) is x
    return x.dtype is dtype or x.dtype.bits < dtype.bits


def _integer_power(x: Expr, y: Expr) -> Expr:
    """Exact, by squaring. Past 2**6 only 0, 1 and -1 have powers that fit any integer type."""
    exponent = expr.select((y < 0) | (y > 63), 62 + (y & 1), y)
    result, square = expr.as_expr(1, x.dtype), x
    for bit in range(6):
        result = expr.select(expr.equal(exponent & (1 << bit), 0), result, result * square)
        square = square * square
    return expr.select((y < 0) & (abs(x) > 1), 0, result)
