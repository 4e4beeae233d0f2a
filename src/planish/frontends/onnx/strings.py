"""Lets operators that only move or compare elements take strings, as indices into a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from planish.errors import ModelError
from planish.frontends.decoders import Decoder
from planish.frontends.onnx.model import Node
from planish.frontends.varying_ranks import rank_varies
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.core import strings

_MOVERS = """
    CenterCropPad Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND OneHot
    Pad Reshape ReverseSequence Scatter ScatterElements ScatterND Slice SpaceToDepth Squeeze
    TensorScatter Tile Transpose Trilu Unique Unsqueeze Where
"""

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_COMPARING = ("CenterCropPad", "Equal", "NonZero", "Pad", "Trilu", "Unique")
"""They compare strings, or need an index that stands for the empty one."""

_STRING_OUTPUTS: Mapping[str, int | None] = {
    **dict.fromkeys(_MOVERS.split(), 1),
    **dict.fromkeys(["Equal", "NonZero", "Shape", "Size"], 0),
    "Split": None,
}
"""For each such operator, how many of its outputs are strings; None for all."""


def decode_on_strings(
    node: Node, decoder: Decoder, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
) -> list[Tensor]:
    reduces = attributes.get("reduction", "none") != "none"
    if node.domain or node.operator not in _STRING_OUTPUTS or reduces:
        raise ModelError("this operator does not take strings")
    given = [x for x in inputs if x is not None and x.dtype is DType.string]
    if node.operator == "Equal" and len(given) == 2 and not any(map(rank_varies, given)):
        return [strings.equal(*given)]
    table, indices = (strings.encode if node.operator in _COMPARING else strings.positions)(given)
    coded: dict[Tensor | None, Tensor] = dict(zip(given, indices, strict=True))
    results = decoder.decode([coded.get(x, x) for x in inputs], attributes)
    if node.operator in _RESHAPES and not rank_varies(results[0]):
        return [strings.reshape(given[0], results[0].shape)]
    decoded = [strings.decode(table, x) for x in results[: _STRING_OUTPUTS[node.operator]]]
    return decoded + results[len(decoded) :]
