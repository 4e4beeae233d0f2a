"""The quantisation schemes: the statistics that each needs, and the form it gives each layer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from planish import progress
from planish.data.feeds.generation import make_inputs
from planish.data.values import tensors_in, widened
from planish.errors import InputError, PlanishError
from planish.executable.signature import Feeds, Source
from planish.ir.dtypes import Array, DType
from planish.quantization.ir.rounding import largest
from planish.quantization.onnx import forms, rounding
from planish.quantization.onnx.draft import Draft, Nodes
from planish.quantization.onnx.fills import reached_by_fills
from planish.quantization.onnx.layers import Layer, weighted_layers, with_links
from planish.quantization.onnx.measuring import ErrorLimits
from planish.quantization.onnx.ranges import NARROWERS, Range
from planish.quantization.onnx.smoothing import FEWEST_ROWS, Smoothing, smoothings, typical
from planish.quantization.onnx.statistics import (
    Moments,
    Observer,
    Statistic,
    extremes,
    histogram,
    moments,
)
from planish.runtime.device import Device

Form = Callable[[Nodes, Layer], None]
Forms = dict[Layer, Form]
"""The form of each layer that is to change."""

_IMAGINED_ROWS = 16
_WIDEST_STATIC_RANGE = 64
"""Over the typical channel's size. In a wider range, that channel would get under four steps."""
_DEEPEST_INTEGER_SUM = 2**31 // (255 * 127)

_HALF_PEAKS = (2.0**-10, 2.0**12)
"""A tensor whose largest magnitude is between these has precision and headroom in float16."""
_LARGEST_HALF_SUM = 2.0**15


@dataclass(frozen=True)
class Task:
    draft: Draft
    calibration: Sequence[Feeds]
    source: Source
    method: str
    block_size: int
    device: Device

    def calibrate(self, wanted: Collection[Statistic]) -> dict[Statistic, Array]:
        """A tensor that the model itself makes infinite, as a mask does, gets no statistics."""
        observer = Observer(self.draft, wanted, self.device)
        for number, feeds in enumerate(self.calibration, 1):
            progress.report(f"calibrating on input {number} of {len(self.calibration)}")
            observer.add(feeds)
        if len(observer.finite) < len(observer.found):
            for name, x in (item for feeds in self.calibration for item in tensors_in(feeds)):
                if widened(x).dtype.kind == "f" and not np.isfinite(widened(x)).all():
                    raise InputError(
                        f"in the calibration data, {name!r} holds NaN or infinity, "
                        "so what is made of it has no range"
                    )
        return observer.finite

    def input_moments(self, layers: Sequence[Layer]) -> dict[Layer, Moments]:
        wanted = _moments_of_inputs(layers)
        observe = self.calibrate if self.calibration else self._on_made_up_inputs
        return _by_layer(wanted, observe(wanted.values()))

    def _on_made_up_inputs(self, wanted: Collection[Statistic]) -> dict[Statistic, Array]:
        """Which channels are large depends more on the weights than on the inputs."""
        progress.report("looking for outlier channels")
        with contextlib.suppress(PlanishError):
            observer = Observer(self.draft, wanted, self.device)
            for seed in range(1, FEWEST_ROWS + 1):
                observer.add(make_inputs(self.source, {}, 1, seed))
                if not any(0 < sums[-1] < FEWEST_ROWS for sums in observer.found.values()):
                    break
            return observer.finite
        return {}


def _moments_of_inputs(layers: Sequence[Layer]) -> dict[Layer, Statistic]:
    return {
        layer: moments(layer.inputs[0], np.moveaxis(layer.weight, layer.channel_axis, -1).shape[-2])
        for layer in layers
        if layer.is_matmul and not layer.is_transposed
    }


def _by_layer(
    wanted: Mapping[Layer, Statistic], seen: Mapping[Statistic, Array]
) -> dict[Layer, Moments]:
    return {layer: Moments.of(seen[each]) for layer, each in wanted.items() if each in seen}


def _weights_only(
    layers: Sequence[Layer], dtype: DType, smooth: Mapping[Layer, Smoothing]
) -> Forms:
    """Embeddings, and the weights tied to them, are int8 in every scheme of 8 bits or fewer."""

    def form(layer: Layer) -> Form:
        if layer.operator == "Gather":
            return partial(forms.table, smoothing=smooth.get(layer))
        if layer in smooth:
            return partial(forms.smoothed_weights, smoothing=smooth[layer])
        return partial(forms.weights_only, dtype=DType.int8 if layer.is_tied else dtype)

    return {layer: form(layer) for layer in layers}


def _tied(layers: Sequence[Layer]) -> list[Layer]:
    return [layer for layer in layers if layer.is_tied or layer.operator == "Gather"]


def _int8(task: Task) -> Forms:
    layers = weighted_layers(task.draft)
    if task.calibration:
        layers = with_links(task.draft, layers)
        static, seen = _static(task, layers, DType.int8, DType.uint8)
    else:
        static, seen = {}, task.input_moments(layers)
    rest = [replace(x, clamp=None) if x.clamp else x for x in layers if x not in static]
    rest = [layer for layer in rest if layer.has_weight]
    smooth = smoothings(rest, seen)
    dynamic: Forms = {
        layer: partial(forms.dynamic, smoothing=smooth.get(layer))
        for layer in rest
        if layer.is_matrix and layer.rows.shape[1] <= _DEEPEST_INTEGER_SUM
    }
    return static | _weights_only(rest, DType.int8, smooth) | dynamic


def _fp8(task: Task) -> Forms:
    layers, dtype = weighted_layers(task.draft), DType.float8_e4m3fn
    if task.calibration:
        static, seen = _static(task, layers, dtype, dtype)
    else:
        static, seen = {}, task.input_moments(_tied(layers))
    rest = [layer for layer in layers if layer not in static]
    return static | _weights_only(rest, dtype, smoothings(_tied(layers), seen))


def _static(
    task: Task, layers: Sequence[Layer], weights: DType, activations: DType
) -> tuple[Forms, dict[Layer, Moments]]:
    """Return the forms of the layers that calibrated ranges suit, and the matmuls' moments."""
    # A matmul with tied weights gives the logits, which one scale for all its input would ruin.
    candidates = [layer for layer in layers if layer.inputs and not layer.is_tied]
    sources: dict[str, str] = {}
    for layer in candidates:
        sources |= {x: sources.get(x, x) for x in layer.rounded}
        if layer.only_moves:
            sources[layer.output] = sources[layer.inputs[0]]
    tensors, wanted = dict.fromkeys(sources.values()), _moments_of_inputs(layers)
    histograms = map(histogram, tensors if task.method in NARROWERS else ())
    found = task.calibrate([*map(extremes, tensors), *histograms, *wanted.values()])
    seen = _by_layer(wanted, found)
    types = {x: layer.dtype for layer in candidates for x in layer.rounded}
    grids = {x: _grid(x, found, task.method, activations, types[x]) for x in tensors}
    known = {x: grid for x, source in sources.items() if (grid := grids[source])}
    quantized = {layer.output for layer in candidates if layer.gives_codes}

    def suits(layer: Layer) -> bool:
        if not all(x in known for x in layer.rounded):
            return False
        if activations.is_float or not layer.is_matrix or layer not in seen:
            return True
        span = found[extremes(sources[layer.inputs[0]])].sum()
        is_narrow = span <= _WIDEST_STATIC_RANGE * typical(seen[layer].rms)
        return is_narrow or layer.inputs[0] in quantized

    form = partial(forms.calibrated, dtype=weights, grids=known)
    return dict.fromkeys(filter(suits, candidates), form), seen


def _grid(
    tensor: str,
    seen: Mapping[Statistic, Array],
    method: str,
    dtype: DType,
    scale_type: np.dtype[Any],
) -> forms.Grid | None:
    """A tensor that was never seen, was all zeros or was not finite gets none."""
    below, above = seen.get(extremes(tensor), (0, 0))
    if not any(span := Range(-below, above)):
        return None
    if method in NARROWERS:
        narrowed = NARROWERS[method](span, seen[histogram(tensor)], dtype)
        span = narrowed if any(narrowed) else span
    scale, zero = span.grid(dtype)
    return rounding.storable(np.asarray(scale), scale_type), np.asarray(zero, dtype.numpy)


def _four_bits(task: Task, dtype: DType) -> Forms:
    layers = weighted_layers(task.draft)
    seen = task.input_moments(layers)
    form = partial(forms.blocked, dtype=dtype, size=task.block_size)
    blocked: Forms = {
        layer: partial(form, energy=_energy(seen[layer]) if layer in seen else None)
        for layer in layers
        if layer.is_matmul and not layer.is_tied
    }
    return _weights_only(layers, DType.int8, smoothings(_tied(layers), seen)) | blocked


def _energy(x: Moments) -> Array:
    """Sums of squares, plus some rows with equal channels, so that a few rows cannot mislead."""
    energy: Array = x.rms**2 * x.rows + np.median(x.rms**2) * _IMAGINED_ROWS
    return energy


def _float16(task: Task) -> Forms:
    least, most = _HALF_PEAKS
    layers = [
        layer
        for layer in weighted_layers(task.draft)
        if layer.dtype != np.float16 and least <= layer.peak <= largest(DType.float16)
    ]
    edges = {x: [extremes(x.inputs[0]), extremes(x.output)] for x in layers if x.inputs}
    wanted = [statistic for each in edges.values() for statistic in each]
    seen = task.calibrate(wanted) if task.calibration else {}
    filled = reached_by_fills(task.draft, most) if task.calibration else set()

    def form(layer: Layer) -> Form:
        fits = all(x in seen and least <= seen[x].max() <= most for x in edges.get(layer, []))
        if not layer.inputs or (fits and filled.isdisjoint(layer.node.input)):
            return partial(forms.half, is_computed_wide=False)
        if layer.is_matmul and (peak := _largest_safe_input(layer)) >= 1:
            return partial(forms.scaled_half, peak=peak)
        return partial(forms.half, is_computed_wide=True)

    return {layer: form(layer) for layer in layers}


def _largest_safe_input(layer: Layer) -> float:
    """Return a power of two up to which no input can overflow a float16 sum of this matmul."""
    weight = np.moveaxis(layer.weight, layer.channel_axis, -1)
    gain = np.abs(weight).sum(-2, np.float32).max()
    return float(2 ** np.floor(np.log2(_LARGEST_HALF_SUM / max(gain, 1))))


class Scheme(NamedTuple):
    least_opset: int
    forms: Callable[[Task], Forms]
    limits: ErrorLimits
    """Past these, a result counts as much worse than the original."""


_FOUR_BIT_LIMITS = ErrorLimits(0.5, 0.3, on_noise=2)
"""A small language model that is good in four bits diverges by 0.3 on random tokens."""

SCHEMES = {
    "int8": Scheme(13, _int8, ErrorLimits(error=0.25, divergence=0.04)),
    "int4": Scheme(21, partial(_four_bits, dtype=DType.uint4), _FOUR_BIT_LIMITS),
    "fp8": Scheme(21, _fp8, ErrorLimits(0.25, 0.1)),
    "fp4": Scheme(23, partial(_four_bits, dtype=DType.float4_e2m1fn), _FOUR_BIT_LIMITS),
    "float16": Scheme(7, _float16, ErrorLimits(0.1, 0.04)),
}
