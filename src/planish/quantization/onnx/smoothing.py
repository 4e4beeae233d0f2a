"""Shifts and scales the outlier channels of a matmul's input, as SmoothQuant does.

x @ w = ((x - shift) / factor) @ (factor * w) + shift @ w, and both new operands round better.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from planish.ir.dtypes import Array
from planish.quantization.onnx.layers import Layer
from planish.quantization.onnx.statistics import Moments

FEWEST_ROWS = 16
"""With fewer, chance would pass for outliers."""
_OUTLIER, _SHIFTED = 4, 2
"""Multiples of the typical channel's size: from which to smooth a tensor, and shift a channel."""
_DOUBT = 1 / 8
"""Real inputs may miss a measured mean by this share of it."""


class Smoothing(NamedTuple):
    """Two float32 vectors, with an element for each input channel."""

    shift: Array
    factor: Array


def smoothings(layers: Sequence[Layer], seen: Mapping[Layer, Moments]) -> dict[Layer, Smoothing]:
    """Return one for each matmul with outliers, and for each embedding that is tied to one."""
    found: dict[Layer, Smoothing] = {}
    for group in _groups([x for x in layers if x.is_matrix]):
        inputs = {x: seen[x] for x in group if x in seen and seen[x].rows >= FEWEST_ROWS}
        if not any(each.rms.max() > _OUTLIER * typical(each.rms) for each in inputs.values()):
            continue
        shifts = {layer: _shift(each) for layer, each in inputs.items()}
        factor = _factor(group, [_spread(inputs[x], shift) for x, shift in shifts.items()])
        owners = {layer.owner for layer in group}
        tables = [x for x in layers if x.operator == "Gather" and x.owner in owners]
        for layer in (*group, *tables):
            found[layer] = Smoothing(shifts.get(layer, np.zeros_like(factor)), factor)
    return found


def typical(sizes: Array) -> float:
    """The median of those that are not zero."""
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def _groups(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Layers that share an input or weights need one factor, or each would have its own copy."""
    groups: list[tuple[set[object], list[Layer]]] = []
    for layer in layers:
        keys: set[object] = {("weights", layer.owner), (layer.inputs[0], layer.is_transposed)}
        joined = [group for group in groups if group[0] & keys]
        groups = [group for group in groups if not group[0] & keys]
        members = [*(x for _, each in joined for x in each), layer]
        groups.append((keys.union(*(each for each, _ in joined)), members))
    return [members for _, members in groups]


def _shift(x: Moments) -> Array:
    is_offset = (x.rms > _SHIFTED * typical(x.rms)) & (2 * x.mean**2 > x.rms**2)
    return np.where(is_offset, x.mean, 0).astype(np.float32)


def _spread(x: Moments, shift: Array) -> Array:
    """The size of each channel once it is shifted, over that of the typical one."""
    sizes: Array = np.sqrt(np.maximum(x.rms**2 - shift**2, 0) + (_DOUBT * shift) ** 2)
    return sizes / typical(sizes)


def _factor(group: Sequence[Layer], spreads: Sequence[Array]) -> Array:
    """Give a channel's activations and its weights the same relative size."""
    squares = sum(np.einsum("nk,nk->k", x.rows, x.rows, dtype=np.float64) for x in group)
    weights = np.sqrt(squares)
    ratio = np.maximum(np.max(spreads, axis=0), 1) / np.maximum(weights / typical(weights), 0.1)
    factor: Array = np.sqrt(ratio).astype(np.float32)
    return factor
