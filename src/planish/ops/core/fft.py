"""A mixed-radix FFT of any length, whose stages are matmuls. Tensors are [..., length, parts].

A length with a large prime factor becomes a convolution, by Bluestein's algorithm. One that is not
known while compiling is split into three factors on each call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Operand
from planish.ir.reductions import dot, reduce
from planish.ir.scalar import Op
from planish.ops.builder import Builder, Tensor
from planish.ops.core import control
from planish.ops.core.creation import full, vector

_LONGEST_DIRECT = 512
"""Up to this length, one matmul is quicker than a transform's factors are."""
_LARGEST_PRIME_RADIX = 1024
_MOST_DIVISORS_TRIED = 1024
_COST_OF_BLUESTEIN = 24
"""In cube roots of the length. A direct transform costs the sum of its radices."""
_REAL = DType.float64


def fft(x: Tensor, length: Dim, sign: int, count: Dim, parts: int) -> Tensor:
    """Return the first `count` frequencies of `x`, which is cut or padded to `length`.

    The last axis holds a real part and perhaps an imaginary one; the result has `parts` of them.
    """
    if isinstance(length, int):
        if max(radices := _radices(length)) <= _LARGEST_PRIME_RADIX:
            return _cooley_tukey(x, radices, sign, count, parts)
        padded = 1 << (2 * length - 2).bit_length()
        return _bluestein(x, length, _radices(padded), sign, count, parts)
    is_smooth, found = _radices_at_run_time(x.graph, length)
    return control.choose(
        x.graph,
        is_smooth,
        lambda: [_cooley_tukey(x, found, sign, count, parts)],
        lambda: [_bluestein(x, length, found, sign, count, parts)],
    )[0]


def cosine(step: Operand, steps: Operand, dtype: DType = _REAL) -> Expr:
    """Return the cosine of so many steps of a turn. The angle is reduced exactly."""
    step, steps = (expr.cast(expr.as_expr(each, _REAL), _REAL) for each in (step, steps))
    nearest = abs(step - steps * expr.apply(Op.rint, step / steps))
    return expr.apply(Op.sin, expr.cast((steps - nearest * 4) / steps * (math.pi / 2), dtype))


def _root(step: Operand, steps: Dim, sign: int, part: Dim, dtype: DType) -> Expr:
    """Return one part of exp(sign * 2 pi i * step / steps)."""
    quarters = expr.cast(expr.as_expr(step, _REAL), _REAL) * (4 * sign)
    # A table of fixed size is made once, so it can afford float64.
    real = _REAL if isinstance(steps, int) else dtype
    return expr.cast(cosine(quarters - part * steps, 4 * steps, real), dtype)


def _times(x: Callable[[int], Expr], y: Callable[[int], Expr], part: Dim) -> Expr:
    """Return one part of the product of two complex numbers."""
    return expr.select(expr.equal(part, 0), x(0) * y(0) - x(1) * y(1), x(0) * y(1) + x(1) * y(0))


def _radices(length: int) -> list[int]:
    candidates = range(math.isqrt(length) if length > _LONGEST_DIRECT else 1, 0, -1)
    factor = next(each for each in candidates if length % each == 0)
    return [length] if factor == 1 else _radices(factor) + _radices(length // factor)


def _radices_at_run_time(graph: Builder, length: Dim) -> tuple[Expr, list[Dim]]:
    """Tell whether the length has three small factors. Return them, or else those of a longer
    transform, for Bluestein's algorithm."""

    def divisor(whole: Expr, power: int) -> Expr:
        """The greatest whose power is at most `whole`."""

        def candidate(k: Dim) -> Expr:
            tried = expr.as_expr(k + 1, _REAL)
            divides = expr.equal(expr.apply(Op.rint, whole / tried) * tried, whole)
            return expr.select(divides & (math.prod([tried] * power) <= whole), tried, 1)

        return full(graph, (), _REAL, reduce(Op.max, [_MOST_DIVISORS_TRIED], candidate))[()]

    size = expr.as_expr(length, _REAL)
    first = divisor(size, 3)
    second = divisor(size / first, 2)
    factors = [first, second, size / first / second]
    is_smooth = sum(factors[1:], first) <= expr.apply(Op.pow, size, 1 / 3) * _COST_OF_BLUESTEIN
    side = expr.apply(Op.ceil, expr.apply(Op.pow, size * 2, 1 / 3))
    padded = [side, side, expr.apply(Op.ceil, size * 2 / (side * side))]
    chosen = [
        is_smooth,
        *(expr.select(is_smooth, *pair) for pair in zip(factors, padded, strict=True)),
    ]
    flag, *radices = graph.sizes(
        vector(graph, [expr.cast(each, DType.int64) for each in chosen]), signed=False
    )
    return expr.less(0, flag), radices


def _cooley_tukey(x: Tensor, radices: Sequence[Dim], sign: int, count: Dim, parts: int) -> Tensor:
    """Lay the signal out as a matrix, and transform its columns and then its rows."""
    graph, outer, dtype = x.graph, x.shape[:-2], x.dtype
    rows, *others = radices
    if not others:
        return _direct(x, rows, sign, count, parts)
    columns = dims.product(others)
    # Neither the rows that padding adds are summed, nor the frequencies past `count` computed.
    filled, wanted = rows, columns
    if isinstance(rows, int) and isinstance(columns, int):
        filled = dims.minimum(rows, dims.ceildiv(x.shape[-2], columns))
        wanted = dims.ceildiv(count, rows)
    matrix = graph.map(
        (*outer, columns, filled, x.shape[-1]),
        dtype,
        lambda *i: x.padded((*i[:-3], i[-2] * columns + i[-3], i[-1])),
    )
    inner = _direct(matrix, rows, sign, rows, 2)
    twiddles = graph.map(
        (rows, columns, 2),
        dtype,
        lambda r, c, part: _root(r * c, rows * columns, sign, part, dtype),
    )

    def twiddled(*index: Dim) -> Expr:
        *item, row, column, part = index
        return _times(
            lambda p: inner[*item, column, row, p], lambda p: twiddles[row, column, p], part
        )

    matrix = graph.map((*outer, rows, columns, 2), dtype, twiddled)
    whole = _cooley_tukey(matrix, others, sign, wanted, parts)
    return graph.map(
        (*outer, count, parts), dtype, lambda *i: whole[*i[:-2], i[-2] % rows, i[-2] // rows, i[-1]]
    )


def _direct(x: Tensor, length: Dim, sign: int, count: Dim, parts: int) -> Tensor:
    terms = (dims.minimum(x.shape[-2], length), x.shape[-1])

    def entry(n: Dim, source: Dim, k: Dim, target: Dim) -> Expr:
        """What one part of a sample gives to one part of a frequency."""
        return _root(n * k, length, sign, target - source, x.dtype)

    def element(*index: Dim) -> Expr:
        return dot(terms, lambda *n: (x[*index[:-2], *n], basis[*n, *index[-2:]]), x.dtype)

    basis = x.graph.map((*terms, count, parts), x.dtype, entry)
    return x.graph.map((*x.shape[:-2], count, parts), x.dtype, element)


def _bluestein(
    x: Tensor, length: Dim, radices: Sequence[Dim], sign: int, count: Dim, parts: int
) -> Tensor:
    """As nk = (n^2 + k^2 - (k - n)^2) / 2, a transform is a convolution between two chirps."""
    graph, outer, dtype, padded = x.graph, x.shape[:-2], x.dtype, dims.product(radices)

    def chirp_at(n: Dim, part: Dim) -> Expr:
        return _root(dims.mod(n * n, 2 * length), 2 * length, sign, part, dtype)

    def conjugate(at: Dim, part: Dim) -> Expr:
        value = chirp.padded([dims.minimum(at, padded - at), part]) / padded
        return expr.select(expr.equal(part, 0), value, -value)

    def multiplied(signal: Tensor, table: Tensor, size: Dim, kept_parts: int = 2) -> Tensor:
        def element(*index: Dim) -> Expr:
            *place, part = index
            return _times(lambda p: signal.padded([*place, p]), lambda p: table[place[-1], p], part)

        return graph.map((*outer, size, kept_parts), dtype, element)

    chirp = graph.map((length, 2), dtype, chirp_at)
    response = _cooley_tukey(graph.map((padded, 2), dtype, conjugate), radices, -1, padded, 2)
    spectrum = _cooley_tukey(multiplied(x, chirp, length), radices, -1, padded, 2)
    convolved = _cooley_tukey(multiplied(spectrum, response, padded), radices, 1, count, 2)
    return multiplied(convolved, chirp, count, parts)
