"""Decoders of Fourier transforms, windows and mel filters."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.tensors import FLOAT, dtype_of
from planish.ops.builder import Tensor
from planish.ops.checks import only_size
from planish.ops.core import spectral
from planish.ops.core.views import reshape


@operator("DFT", since=17)
def dft_17(
    x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    size = None if length is None else only_size(length)
    return spectral.dft(x, axis, size, inverse=bool(inverse), onesided=bool(onesided))


@operator("DFT", since=20)
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = -2 if axis is None else x.graph.ints(reshape(axis, ()))[0]
    return dft_17(x, length, axis=along, inverse=inverse, onesided=onesided)


@operator("STFT", since=17)
def stft(
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    size = None if length is None else only_size(length)
    return spectral.stft(signal, only_size(step), window, size, onesided=bool(onesided))


def _window(
    coefficients: Sequence[float],
    size: Tensor,
    *,
    periodic: int = 1,
    output_datatype: int = FLOAT,
) -> Tensor:
    dtype = dtype_of(output_datatype)
    return spectral.cosine_window(
        size.graph, only_size(size), coefficients, dtype, periodic=bool(periodic)
    )


operator("HannWindow", since=17)(partial(_window, (0.5, -0.5)))
operator("BlackmanWindow", since=17)(partial(_window, (0.42, -0.5, 0.08)))
operator("HammingWindow", since=17)(partial(_window, (25 / 46, -21 / 46)))


@operator("HammingWindow", since=29)
def hamming_window(
    size: Tensor,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = FLOAT,
) -> Tensor:
    return _window((alpha, -beta), size, periodic=periodic, output_datatype=output_datatype)


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    count: Tensor,
    length: Tensor,
    sample_rate: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    output_datatype: int = FLOAT,
) -> Tensor:
    dtype = dtype_of(output_datatype)
    return spectral.mel_filters(
        only_size(count), only_size(length), only_size(sample_rate), low, high, dtype
    )
