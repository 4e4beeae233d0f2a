"""What each scheme needs to know of a model, and which form it gives each layer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from planish.data.feeds.generation import make_inputs
from planish.errors import InputError, PlanishError
from planish.executable.signature import Feeds, Source
from planish.ir.dtypes import Array, DType
from planish.quantization import forms, rounding
from planish.quantization.draft import Draft, Nodes, attribute_of
from planish.quantization.layers import Layer, weighted_layers, with_links
from planish.quantization.ranges import NARROWERS, Range
from planish.quantization.statistics import Statistic, energy, extremes, histogram, observe
from planish.runtime.device import Device

Plan = dict[Layer, Callable[[Nodes, Layer], None]]
"""The form of each layer that is to change."""

_IMAGINED_ROWS = 16

_HALF_PEAKS = (2.0**-10, 2.0**12)
"""A tensor whose largest magnitude is between these has precision and room to grow in float16."""


@dataclass(frozen=True)
class Task:
    draft: Draft
    calibration: Sequence[Feeds]
    source: Source
    examples: Sequence[Feeds]
    """Inputs of some kind, made up if need be."""
    method: str
    block_size: int
    device: Device

    def observe(
        self, wanted: Collection[Statistic], samples: Sequence[Feeds]
    ) -> dict[Statistic, Array]:
        return observe(self.draft, wanted, samples, self.device)

    def calibrate(self, wanted: Collection[Statistic]) -> dict[Statistic, Array]:
        found = self.observe(wanted, self.calibration)
        for statistic, vector in found.items():
            if not np.isfinite(vector).all():
                raise InputError(
                    f"on the calibration data, the tensor {statistic.tensor!r} holds NaN or "
                    "infinity, so it has no range"
                )
        return found


def _uncalibrated(layers: Sequence[Layer], dtype: DType) -> Plan:
    """Embeddings, and the weights tied to them, are int8 in every scheme of 8 bits or fewer."""
    return {
        layer: forms.table
        if layer.operator == "Gather"
        else partial(forms.weights_only, dtype=DType.int8 if layer.is_tied else dtype)
        for layer in layers
    }


def _int8(task: Task) -> Plan:
    layers = weighted_layers(task.draft)
    if task.calibration:
        return _calibrated(task, with_links(task.draft, layers), DType.int8, DType.uint8)
    matrices = [layer for layer in layers if layer.is_product and layer.weight.ndim == 2]
    return _uncalibrated(layers, DType.int8) | dict.fromkeys(matrices, forms.dynamic)


def _fp8(task: Task) -> Plan:
    layers, dtype = weighted_layers(task.draft), DType.float8_e4m3fn
    return (
        _calibrated(task, layers, dtype, dtype)
        if task.calibration
        else _uncalibrated(layers, dtype)
    )


def _calibrated(task: Task, layers: Sequence[Layer], weights: DType, activations: DType) -> Plan:
    # A product with tied weights gives the logits, which one scale for all its input would ruin.
    wanting = [layer for layer in layers if layer.inputs and not layer.is_tied]
    grids = _grids(task, wanting, activations)
    form = partial(forms.calibrated, dtype=weights, grids=grids)
    plan: Plan = {layer: form for layer in wanting if all(x in grids for x in layer.rounded)}
    rest = [replace(x, clamp=None) for x in layers if x.has_weight and x not in plan]
    return plan | _uncalibrated(rest, weights)


def _grids(task: Task, layers: Sequence[Layer], dtype: DType) -> dict[str, forms.Grid]:
    """A tensor that was never seen, or was all zeros, gets none."""
    sources: dict[str, str] = {}
    for layer in layers:
        sources |= {x: sources.get(x, x) for x in layer.rounded}
        if layer.only_moves:
            sources[layer.output] = sources[layer.inputs[0]]
    tensors = dict.fromkeys(sources.values())
    narrow = NARROWERS.get(task.method)
    seen = task.calibrate([*map(extremes, tensors), *map(histogram, tensors if narrow else ())])
    types = {x: layer.dtype for layer in layers for x in layer.rounded}
    grids = {}
    for tensor in tensors:
        below, above = seen[extremes(tensor)]
        span = Range(-below, above)
        if narrow and any(span):
            narrowed = narrow(span, seen[histogram(tensor)], dtype)
            span = narrowed if any(narrowed) else span
        if any(span):
            scale, zero = span.grid(dtype)
            grids[tensor] = (
                rounding.storable(np.asarray(scale), types[tensor]),
                np.asarray(zero, dtype.numpy),
            )
    return {x: grids[source] for x, source in sources.items() if source in grids}


def _four_bits(task: Task, dtype: DType) -> Plan:
    layers = weighted_layers(task.draft)
    products = [layer for layer in layers if layer.is_product]
    wanted = {
        layer: energy(layer.inputs[0], np.moveaxis(layer.weight, layer.channel_axis, -1).shape[-2])
        for layer in products
        if not attribute_of(layer.node, "transA", 0)
    }
    seen = task.calibrate(wanted.values()) if task.calibration else _guessed(task, wanted.values())
    energies = {layer: _steadied(seen[each]) for layer, each in wanted.items() if each in seen}
    form = partial(forms.blocked, dtype=dtype, size=task.block_size)
    plan = _uncalibrated(layers, DType.int8)
    for layer in products:
        if not layer.is_tied:
            plan[layer] = partial(form, energy=energies.get(layer))
        elif layer in energies:
            plan |= _with_searched_scales(plan, layer, energies[layer])
    return plan


def _with_searched_scales(plan: Plan, head: Layer, squares: Array) -> Plan:
    """A few huge channels reach an output layer, so even in int8 it matters how they round."""
    columns = head.rows.T
    [scale] = rounding.in_blocks(columns, len(columns), DType.int8, squares).scale
    tables = [x for x in plan if x.operator == "Gather" and np.array_equal(x.rows, head.rows)]
    product = partial(forms.weights_only, dtype=DType.int8, least_scale=scale)
    return {head: product, **dict.fromkeys(tables, partial(forms.table, least_scale=scale))}


def _guessed(task: Task, wanted: Collection[Statistic]) -> dict[Statistic, Array]:
    """Which channels are large depends more on the weights than on the inputs, so noise will do."""
    try:
        seen = task.observe(wanted, [make_inputs(task.source, {}, 1, seed=1)])
    except PlanishError:
        return {}
    return {statistic: sums for statistic, sums in seen.items() if np.isfinite(sums).all()}


def _steadied(sums: Array) -> Array:
    """Add some rows in which all channels are alike, lest a few real ones mislead."""
    squares, count = sums[:-1], max(sums[-1], 1)
    steadied: Array = squares + np.median(squares) / count * _IMAGINED_ROWS
    return steadied


def _float16(task: Task) -> Plan:
    least, most = _HALF_PEAKS
    layers = [
        layer
        for layer in weighted_layers(task.draft)
        if layer.dtype != np.float16 and least <= layer.peak <= rounding.largest(DType.float16)
    ]
    edges = {
        layer: [extremes(layer.inputs[0]), extremes(layer.output)]
        for layer in layers
        if layer.inputs
    }
    wanted = [statistic for each in edges.values() for statistic in each]
    seen = task.calibrate(wanted) if task.calibration else task.observe(wanted, task.examples)

    def is_safe(layer: Layer) -> bool:
        has_small_bias = layer.bias is None or np.abs(layer.bias).max() <= most
        return has_small_bias and all(least <= seen[x].max() <= most for x in edges.get(layer, []))

    return {layer: partial(forms.half, is_computed_wide=not is_safe(layer)) for layer in layers}


class Scheme(NamedTuple):
    least_opset: int
    plan: Callable[[Task], Plan]


SCHEMES = {
    "int8": Scheme(13, _int8),
    "int4": Scheme(21, partial(_four_bits, dtype=DType.uint4)),
    "fp8": Scheme(21, _fp8),
    "fp4": Scheme(23, partial(_four_bits, dtype=DType.float4_e2m1fn)),
    "float16": Scheme(7, _float16),
}
