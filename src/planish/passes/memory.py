"""Place each segment's inner values in one arena, at offsets that are expressions of the sizes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.expr import Value
from planish.ir.graph import Graph, Segment

ALIGNMENT = 256


@dataclass(eq=False)
class _Slot:
    """A part of the arena that values take turns in."""

    size: Dim


def plan_memory(graph: Graph) -> Graph:
    return graph.with_nodes(
        _planned(node) if isinstance(node, Segment) else node for node in graph.nodes
    )


def _planned(segment: Segment) -> Segment:
    last_use = {value: node for node in segment.nodes for value in node.inputs}
    results = set(segment.results)
    slot_of: dict[Value, _Slot] = {}
    free: list[_Slot] = []
    for node in segment.nodes:
        if node.output not in results:
            slot_of[node.output] = _take(free, node.output.size * node.output.dtype.itemsize)
        free += [slot_of[v] for v in node.inputs if v in slot_of and last_use[v] is node]
    starts: dict[_Slot, Dim] = {}
    end: Dim = 0
    for slot in dict.fromkeys(slot_of.values()):
        starts[slot] = end
        end += dims.ceildiv(slot.size, ALIGNMENT) * ALIGNMENT
    offsets = {value: starts[slot] for value, slot in slot_of.items()}
    return replace(segment, offsets=offsets, arena_bytes=end)


def _take(free: list[_Slot], size: Dim) -> _Slot:
    """Of the slots that are big enough take the last one freed, which is likeliest in cache."""
    wanted = dims.estimate(size)
    for slot in reversed(free):
        if wanted * 16 >= dims.estimate(slot.size) >= wanted and dims.at_most(size, slot.size):
            free.remove(slot)
            return slot
    for slot in reversed(free):
        if wanted >= dims.estimate(slot.size) and dims.at_most(slot.size, size):
            free.remove(slot)
            slot.size = size
            return slot
    return _Slot(size)
