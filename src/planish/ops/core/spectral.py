"""Fourier transforms, windows and mel filters.

The last axis of a signal holds its real part and, if it has size 2, its imaginary part.
"""

from __future__ import annotations

from collections.abc import Sequence

from planish.errors import ModelError
from planish.ir import dims, expr
from planish.ir.dims import Dim, with_item
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import as_shape, axis_of, float_dtype, only_element, same_size
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.fft import cosine, fft
from planish.ops.core.views import reshape, transpose


def dft(
    x: Tensor,
    axis: int,
    length: Dim | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    """The signal is cut or padded to `length`.

    With `onesided` the spectrum is the first half of that of a real signal.
    """
    dtype, axis = float_dtype(x), axis_of(axis, x.rank)
    if axis == x.rank - 1 or x.graph.static(x.shape[-1]) not in (1, 2):
        raise ModelError(f"cannot transform axis {axis} of a signal of shape {list(x.shape)}")
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    x.graph.require(expr.less(0, length), "the length of a transform cannot be {}", length)
    length = dims.maximum(length, 1)
    order = [other for other in range(x.rank - 1) if other != axis] + [axis, x.rank - 1]
    signal = cast(transpose(x, order), dtype.compute)
    half = dims.floordiv(length, 2) + 1
    if inverse and onesided:
        result = fft(_with_mirror(signal, half, length), length, 1, length, 1)
    else:
        result = fft(signal, length, 1 if inverse else -1, half if onesided else length, 2)
    if inverse:
        result = pointwise(lambda a: a / length, result)
    return cast(transpose(result, [order.index(other) for other in range(x.rank)]), dtype)


def _with_mirror(spectrum: Tensor, half: Dim, length: Dim) -> Tensor:
    """Double each frequency that also stands for its omitted conjugate."""

    def element(*index: Dim) -> Expr:
        alone = expr.equal(index[-2], 0) | expr.equal(2 * index[-2], length)
        return expr.select(alone, spectrum[index], spectrum[index] * 2)

    shape = with_item(spectrum.shape, spectrum.rank - 2, dims.minimum(spectrum.shape[-2], half))
    return spectrum.graph.map(shape, spectrum.dtype, element)


def stft(
    signal: Tensor, step: Dim, window: Tensor | None, length: Dim | None, *, onesided: bool
) -> Tensor:
    """From [batch, samples, parts] to [batch, frames, frequencies, 2]."""
    graph = signal.graph
    if signal.rank == 2:  # As PyTorch exports a real signal.
        signal = reshape(signal, (*signal.shape, 1))
    if signal.rank != 3 or (window is not None and window.rank != 1):
        raise ModelError("a signal must be [batch, samples, parts], and its window a vector")
    batch, samples, parts = signal.shape
    if window is not None:
        float_dtype(signal, window)
        wanted = window.shape[0] if length is None else length
        length = same_size(graph, wanted, window.shape[0], "the lengths of frame and window")
    length = samples if length is None else length
    fits = expr.less(0, step) & expr.less(0, length) & expr.at_most(length, samples)
    graph.require(fits, "cannot take frames of {} every {} from {} samples", length, step, samples)
    step = dims.maximum(step, 1)

    def sample(item: Dim, frame: Dim, at: Dim, part: Dim) -> Expr:
        element = signal[item, frame * step + at, part]
        return element if window is None else element * window[at]

    shape = (batch, dims.floordiv(samples - length, step) + 1, length, parts)
    frames = graph.map(shape, float_dtype(signal).compute, sample)
    return cast(dft(frames, 2, onesided=onesided), signal.dtype)


def cosine_window(
    graph: Builder, size: Dim, coefficients: Sequence[float], dtype: DType, *, periodic: bool
) -> Tensor:
    """Return the sum of `coefficients[k] * cos(k * angle)`, as the angle goes round once."""
    [size] = as_shape(graph, [size])
    steps = dims.maximum(size if periodic else size - 1, 1)

    def element(at: Dim) -> Expr:
        total = expr.as_expr(coefficients[0], DType.float64)
        for harmonic, coefficient in enumerate(coefficients[1:], 1):
            total += cosine(harmonic * at, steps) * coefficient
        return expr.cast(total, dtype)

    return graph.map([size], dtype, element)


def mel_filters(
    count: Dim, length: Dim, sample_rate: Dim, low: Tensor, high: Tensor, dtype: DType
) -> Tensor:
    """Return [frequencies, filters]: triangles whose corners lie on whole frequency bins."""
    graph = low.graph
    valid = expr.at_most(0, count) & expr.less(0, length) & expr.less(0, sample_rate)
    graph.require(valid, "no {} mel filters for {} samples at {} Hz", count, length, sample_rate)
    count, length = dims.maximum(count, 0), dims.maximum(length, 0)
    first, last = (
        expr.apply(Op.log1p, expr.cast(only_element(edge), DType.float64) / 700)
        for edge in (low, high)
    )

    def corner(number: Dim) -> Expr:
        hertz = expr.apply(Op.expm1, (last - first) / (count + 2) * number + first) * 700
        return expr.apply(Op.floor, hertz * (length + 1) / sample_rate)

    corners = graph.map([count + 2], DType.float64, corner)

    def element(frequency: Dim, number: Dim) -> Expr:
        left, peak, right = (corners[number + i] for i in range(3))
        foot = expr.select(peak > frequency, left, right)
        slope = (frequency - foot) / (peak - foot)
        inside = (left < frequency) & (right > frequency)
        weight = expr.select(expr.equal(peak, frequency), 1, expr.select(inside, slope, 0))
        return expr.cast(weight, dtype)

    return graph.map((dims.floordiv(length, 2) + 1, count), dtype, element)
