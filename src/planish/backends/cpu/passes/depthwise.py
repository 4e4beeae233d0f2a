"""Fuses a depthwise convolution or a pool with the convolutions on either side of it.

The kernels stay as they are, but run interleaved, on a few lines of the image at a time. The large
images between them then never leave the cache. `schedules/bands.py` has the loop.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from planish.backends.cpu.dots import PanelDot, SparseDot
from planish.ir import dims
from planish.ir.dims import Dim, Index, Shape
from planish.ir.expr import Value
from planish.ir.graph import Compute, Graph, Map, Segment
from planish.ir.reductions import Reduce, anchor_of, reductions_in
from planish.ir.terms import substitute
from planish.rewrite.rewriter import Rewriter
from planish.rewrite.uses import Uses

NARROWEST_LINE = 24
_LEAST_BYTES, _TYPICAL_SIDE = 96 << 10, 128
"""Of one image. A few smaller ones stay in the cache anyway."""


class Reach(NamedTuple):
    """Line `y` of a result reads the lines from `y * stride + first` to `y * stride + last`."""

    stride: int
    first: int
    last: int


def fuse_depthwise(graph: Graph) -> Graph:
    return Rewriter(graph).replace_nodes(Segment, _with_groups)


def _with_groups(segment: Segment) -> Segment | None:
    nodes, uses = segment.nodes, Uses(Graph(segment.inputs, segment.nodes, segment.results))

    def reach(place: int) -> Reach | None:
        """Return how the node after this one reads it, if they can be interleaved."""
        if (
            not 0 <= place < len(nodes) - 1
            or uses.only_user(nodes[place].output) is not nodes[place + 1]
        ):
            return None
        return reach_of(nodes[place + 1], nodes[place].output)

    groups: list[range] = []
    for place, node in enumerate(nodes):
        if not _is_window(node):
            continue
        is_free = not groups or place - 1 not in groups[-1]
        before = is_free and reach(place - 1) is not None and _is_convolution(nodes[place - 1])
        after = reach(place) == (1, 0, 0) and _is_convolution(nodes[place + 1])
        after = after and sides_of(nodes[place + 1].output)[1] == sides_of(node.output)[1]
        group = range(place - before, place + 1 + after)
        if any(_is_large(nodes[n].output) for n in group[:-1]):
            groups.append(group)
    return replace(segment, interleaved=tuple(groups)) if groups else None


def _of_image(value: Value, items: Shape, missing: Dim) -> Shape:
    """Drop the items for axes of size 1. An image that is left with three has a batch of one."""
    kept = tuple(item for item, size in zip(items, value.shape, strict=True) if size != 1)
    return (missing, *kept) if len(kept) == 3 else kept


def sides_of(image: Value) -> Shape:
    """Return the batch, height, width and channels."""
    return _of_image(image, image.shape, 1)


def _is_large(image: Value) -> bool:
    height, width, channels = (dims.estimate(x, _TYPICAL_SIDE) for x in sides_of(image)[1:])
    return (
        height * width * channels * image.dtype.itemsize >= _LEAST_BYTES and width >= NARROWEST_LINE
    )


def _is_image(node: Compute) -> bool:
    return isinstance(node, Map) and len(sides_of(node.output)) == 4


def _is_window(node: Compute) -> bool:
    return _is_image(node) and [*map(type, reductions_in(node.body))] == [Reduce]


def _is_convolution(node: Compute) -> bool:
    """Tell whether a node is a channels-last convolution, whose rows are the pixels."""
    anchor, axes = anchor_of(node.body), dims.indices_in(node.axes)
    return (
        _is_image(node)
        and isinstance(anchor, PanelDot)
        and type(anchor) in (PanelDot, SparseDot)
        and anchor.roles(axes) == ((), axes[:-1], axes[-1:])
    )


def reach_of(node: Compute, image: Value) -> Reach | None:
    """Return which lines of a channels-last image a node reads, if they are of its own image."""
    loads = [load for load in node.loads if load.value is image]
    if len(loads) != 1 or len(sides_of(image)) != 4 or not _is_image(node):
        return None
    item, line, *_ = _of_image(image, loads[0].index, 0)
    own, y, *_ = _of_image(node.output, node.axes, 0)
    if item != own or not isinstance(y, Index) or sides_of(image)[0] != sides_of(node.output)[0]:
        return None
    steps = [dims.stride_along(line, index) for index in (y, *node.loops)]
    ends = dict.fromkeys(node.loops, 0), {tap: tap.extent - 1 for tap in node.loops}
    stride, first, last = steps[0], *(substitute(line, {y: 0} | end) for end in ends)
    is_rising = all(isinstance(step, int) and step >= 0 for step in steps)
    if is_rising and isinstance(stride, int) and isinstance(first, int) and isinstance(last, int):
        return Reach(stride, first, last) if stride else None
    return None
