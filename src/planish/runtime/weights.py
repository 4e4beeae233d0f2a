"""Puts a variant's weights on the device, in little more memory than they end up taking."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from planish.ir import dims
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Value
from planish.ir.graph import Compute, Segment
from planish.runtime.device import Code, Device
from planish.system.disk import release_pages

_PIECE_BYTES = 32 << 20


def pieces_of(segment: Segment) -> Iterator[Segment]:
    """Cut a segment that prepares weights, at places where nothing in its arena is alive."""
    results = set(segment.results)
    last_use = {value: place for place, node in enumerate(segment.nodes) for value in node.inputs}
    nodes: list[Compute] = []
    size = alive_until = 0
    for place, node in enumerate(segment.nodes):
        nodes.append(node)
        if node.output in results:
            size += dims.estimate(node.output.size) * node.output.dtype.itemsize
        else:
            alive_until = max(alive_until, last_use.get(node.output, 0))
        if node is segment.nodes[-1] or (size >= _PIECE_BYTES and place >= alive_until):
            made = tuple(each.output for each in nodes if each.output in results)
            yield replace(segment, nodes=tuple(nodes), results=made)
            nodes, size = [], 0


def prepare(
    constants: Mapping[Value, Array],
    used: set[Value],
    pieces: Mapping[Segment, Code],
    device: Device,
    others: Iterable[Any],
) -> dict[Value, Any]:
    """Return the weights. Those equal to one of `others`, from earlier variants, are shared."""
    known = {_identity(device.download(x)): x for x in others}

    def shared(tensor: Any) -> Any:
        return known.get(_identity(device.download(tensor)), tensor) if known else tensor

    weights = {}
    for value, array in constants.items():
        if value in used:
            weights[value] = array if value.dtype is DType.string else shared(device.upload(array))
            release_pages(array)
    for piece, code in pieces.items():
        results = code.bind({})({**constants, **weights}, {})
        weights.update(zip(piece.results, map(shared, results), strict=True))
        for value in piece.inputs:
            release_pages(constants.get(value))
    return weights


def _identity(array: Array) -> object:
    return array.dtype, array.shape, xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)
