"""Operators that take or give complex tensors, as rotary embeddings and spectra do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from planish.errors import ModelError
from planish.frontends.torch.operators.scalars import settled_by_tracing
from planish.frontends.torch.pairs import Pair
from planish.frontends.torch.registry import Call, decoder_for, reads_complex, scalar
from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.core import linear, special, spectral, views
from planish.ops.core.creation import full
from planish.ops.core.elementwise import apply, pointwise

_ON_EACH_PART = """
    _to_copy _unsafe_view alias clone detach diagonal.default embedding expand flip gather.default
    index.Tensor index_select.default lift_fresh_copy mean.default mean.dim neg permute
    reflection_pad1d repeat select.int slice.Tensor split_with_sizes squeeze.dims sum.default
    sum.dim_IntList t transpose.int unfold unsqueeze view.default
"""


def _pair(call: Call, x: Any) -> Pair:
    """Return a tensor or a number, complex or not, in the precision of the result."""
    if isinstance(x, Pair):
        parts: Sequence[Any] = x.parts
    elif isinstance(x, Tensor):
        parts = x, full(call.graph, x.shape, call.dtype, 0)
    else:
        parts = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    return Pair(*(call.tensor(part, call.dtype) for part in parts))


def _as_for_reals(call: Call, *arguments: Any, **keywords: Any) -> Any:
    """Apply an operator that is linear in the pairs among its arguments to each of their parts."""
    decoder = decoder_for(call.node.target)
    assert decoder is not None

    def part_of(x: Any, which: int) -> Any:
        if isinstance(x, list):
            return [part_of(item, which) for item in x]
        return x.parts[which] if isinstance(x, Pair) else x

    real, imaginary = (decoder(call, *part_of([*arguments], k), **keywords) for k in (0, 1))
    return [*map(Pair, real, imaginary)] if isinstance(real, list) else Pair(real, imaginary)


def _linear_in(places: Sequence[int], call: Call, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(keywords.get("alpha"), complex):
        raise ModelError("alpha must be real")
    pairs = [_lifted(call, x) if at in places else x for at, x in enumerate(arguments)]
    return _as_for_reals(call, *pairs, **keywords)


def _lifted(call: Call, x: Any) -> Any:
    if isinstance(x, list):
        return [_lifted(call, item) for item in x]
    return x if isinstance(x, Pair) else _pair(call, x)


reads_complex(*_ON_EACH_PART.split(), "cat")(partial(_linear_in, [0]))
reads_complex("add.Tensor", "sub.Tensor", "copy.default", "slice_scatter")(
    partial(_linear_in, [0, 1])
)
reads_complex("where.self")(partial(_linear_in, [1, 2]))


def _filling(place: int, call: Call, *arguments: Any, **keywords: Any) -> Any:
    """The argument at `place` is a number to fill with, which is 0 if it is left out."""
    *others, fill = (*arguments, 0)[: place + 1]
    parts = (fill.real, fill.imag) if isinstance(fill, complex) else (fill, 0)
    return _as_for_reals(call, *others, Pair(*parts), **keywords)


reads_complex("scalar_tensor")(partial(_filling, 0))
reads_complex("full.default", "full_like")(partial(_filling, 1))
reads_complex("constant_pad_nd")(partial(_filling, 2))


@reads_complex("sym_size.int")
def size(_: Call, x: Pair, axis: int) -> Dim:
    return x.real.shape[axis]


reads_complex("_assert_tensor_metadata")(settled_by_tracing)


@reads_complex("view_as_complex")
def view_as_complex(_: Call, x: Tensor) -> Pair:
    return Pair.from_last_axis(x)


@reads_complex("view_as_real")
def view_as_real(_: Call, x: Pair) -> Tensor:
    return x.along_last_axis()


def _compute(function: Callable[..., tuple[Expr, Expr]], *operands: Tensor) -> Pair:
    return Pair(*(pointwise(lambda *x: function(*x)[k], *operands) for k in (0, 1)))


def _turned(length: Expr, angle: Expr) -> tuple[Expr, Expr]:
    return length * expr.apply(Op.cos, angle), length * expr.apply(Op.sin, angle)


@reads_complex("complex.default")
def from_parts(_: Call, real: Tensor, imaginary: Tensor) -> Pair:
    return _compute(lambda a, b: (a, b), real, imaginary)


@reads_complex("polar.default")
def polar(_: Call, length: Tensor, angle: Tensor) -> Pair:
    return _compute(_turned, length, angle)


@reads_complex("_conj", "_conj_physical", "conj_physical")
def conjugate(_: Call, x: Pair) -> Pair:
    return Pair(x.real, apply(Op.neg, x.imaginary))


@reads_complex("abs")
def magnitude(_: Call, x: Pair) -> Tensor:
    return pointwise(special.hypot, *x.parts)


@reads_complex("angle")
def angle(_: Call, x: Pair) -> Tensor:
    return pointwise(special.atan2, x.imaginary, x.real)


@reads_complex("exp")
def exponential(_: Call, x: Pair) -> Pair:
    def element(a: Expr, b: Expr) -> tuple[Expr, Expr]:
        real, imaginary = _turned(expr.apply(Op.exp, a), b)
        return real, expr.select(expr.equal(b, 0), b, imaginary)

    return _compute(element, *x.parts)


def _product(times: Callable[[Tensor, Tensor], Tensor], call: Call, x: Any, y: Any) -> Pair:
    (a, b), (c, d) = _pair(call, x).parts, _pair(call, y).parts
    return Pair(apply(Op.sub, times(a, c), times(b, d)), apply(Op.add, times(a, d), times(b, c)))


reads_complex("mul")(partial(_product, partial(apply, Op.mul)))
reads_complex("mm.default", "bmm.default")(partial(_product, linear.matmul))


@reads_complex("div.Tensor", "div.Scalar")
def divide(call: Call, x: Any, y: Any) -> Pair:
    def element(a: Expr, b: Expr, c: Expr, d: Expr) -> tuple[Expr, Expr]:
        """Smith's method, which does not square the divisor."""
        swaps = abs(c) < abs(d)
        a, b = expr.select(swaps, b, a), expr.select(swaps, -a, b)
        c, d = expr.select(swaps, d, c), expr.select(swaps, -c, d)
        is_zero = expr.equal(c, 0)
        ratio = d / c
        scale = c + d * ratio
        return (
            expr.select(is_zero, a / abs(c), (a + b * ratio) / scale),
            expr.select(is_zero, b / abs(c), (b - a * ratio) / scale),
        )

    return _compute(element, *_pair(call, x).parts, *_pair(call, y).parts)


def _transform(
    x: Tensor, axis: int, length: Dim, scaling: int, *, inverse: bool, onesided: bool = False
) -> Tensor:
    """`scaling` is how many times the result is divided by the root of the length."""
    result = spectral.dft(x, axis, length, inverse=inverse, onesided=onesided)
    power = expr.apply(Op.pow, scalar(length, DType.float64), inverse - scaling / 2)
    factor = x.graph.map((), x.dtype.compute, lambda: expr.cast(power, x.dtype.compute))
    return pointwise(lambda a: a * factor[()], result)


def _along(x: Tensor, axes: Sequence[int], scaling: int, *, inverse: bool) -> Tensor:
    for axis in axes:
        x = _transform(x, axis, x.shape[axis], scaling, inverse=inverse)
    return x


@reads_complex("_fft_c2c")
def complex_transform(_: Call, x: Pair, axes: Sequence[int], scaling: int, forward: bool) -> Pair:
    return Pair.from_last_axis(_along(x.along_last_axis(), axes, scaling, inverse=not forward))


@reads_complex("_fft_r2c")
def real_transform(_: Call, x: Tensor, axes: Sequence[int], scaling: int, onesided: bool) -> Pair:
    *others, last = axes
    signal = views.unsqueeze(x, [-1])
    spectrum = _transform(signal, last, x.shape[last], scaling, inverse=False, onesided=onesided)
    return Pair.from_last_axis(_along(spectrum, others, scaling, inverse=False))


@reads_complex("_fft_c2r")
def inverse_real_transform(
    _: Call, x: Pair, axes: Sequence[int], scaling: int, length: Dim
) -> Tensor:
    *others, last = axes
    spectrum = _along(x.along_last_axis(), others, scaling, inverse=True)
    signal = _transform(spectrum, last, length, scaling, inverse=True, onesided=True)
    return views.squeeze(signal, [-1])
