"""Restates a node of the standard opsets 1 to 6 as one of opset 7."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from planish.errors import ModelError
from planish.ir.dims import with_item
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.checks import axis_of, choice
from planish.ops.core import views

LAST = 6

_HINTS = ("broadcast", "consumed_inputs", "is_test", "output_sequence")
"""These attributes only repeat what shapes and outputs tell."""

_TYPES = "FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64"
_TYPE_NUMBERS = {name: number for number, name in enumerate(_TYPES.split(), 1)}


def restated(
    operator: str, opset: int, inputs: list[Tensor | None], given: Mapping[str, Any]
) -> tuple[list[Tensor | None], dict[str, Any]]:
    """Return the node's inputs and attributes."""
    attributes = {name: value for name, value in given.items() if name not in _HINTS}
    match operator, inputs:
        case _, [Tensor() as a, Tensor() as b] if "broadcast" in given and "axis" in given:
            axis = attributes.pop("axis")
            inputs = [a, _starting_at(axis, b, a) if given["broadcast"] else b]
        case "PRelu", [Tensor(rank=rank) as x, Tensor(rank=1) as slopes] if rank > 1:
            inputs = [x, _starting_at(1, slopes, x)]
        case "Cast", _ if isinstance(given.get("to"), str):
            attributes["to"] = choice("type", given["to"], _TYPE_NUMBERS)
        case "Concat", _ if opset < 4:
            attributes.setdefault("axis", 1)
        case "Selu", _ if opset < 6:
            attributes = {"alpha": 1.6732, "gamma": 1.0507} | attributes
        case "Pad", _ if "paddings" in given:
            attributes["pads"] = attributes.pop("paddings")
        case "Reshape", [Tensor() as x] if "shape" in given:
            inputs = [x, x.graph.constant(attributes.pop("shape"), DType.int64)]
        case "Split", [x, Tensor() as sizes]:
            inputs, attributes["split"] = [x], sizes.graph.ints(sizes)
        case "Tile", [Tensor() as x, Tensor() as times, Tensor() as along]:
            axis = axis_of(x.graph.ints(along)[0], x.rank)
            repeats = with_item([1] * x.rank, axis, x.graph.ints(times)[0])
            inputs = [x, x.graph.constant(repeats, DType.int64)]
        case "Upsample", _ if "height_scale" in given:
            scales = attributes.pop("height_scale"), attributes.pop("width_scale")
            attributes["scales"] = [1.0, 1.0, *scales]
    return inputs, attributes


def _starting_at(axis: int, x: Tensor, whole: Tensor) -> Tensor:
    """Line the first axis of `x` up with an axis of `whole`."""
    later = whole.rank - axis_of(axis, whole.rank) - x.rank
    if later < 0:
        raise ModelError(f"{list(x.shape)} does not fit {list(whole.shape)} from axis {axis} on")
    return views.reshape(x, [*x.shape, *[1] * later])
