"""Places each segment's temporaries in one arena, at offsets that are expressions of the sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.expr import Value
from planish.ir.graph import Graph, Segment
from planish.rewrite.rewriter import Rewriter
from planish.rewrite.uses import Uses

ALIGNMENT = 256
_TYPICAL_SIZE = 256
_MOST_WASTE = 16
"""A value does not take a slot that is more than so many times its size."""


@dataclass(eq=False)
class _Slot:
    """A part of the arena, shared by values whose lifetimes do not overlap."""

    sizes: list[Dim] = field(default_factory=list)
    typical: int = 0

    def admit(self, size: Dim) -> _Slot:
        if not any(_is_plainly_within(size, other) for other in self.sizes):
            self.sizes = [*(x for x in self.sizes if not _is_plainly_within(x, size)), size]
        self.typical = max(self.typical, dims.estimate(size, _TYPICAL_SIZE))
        return self


def plan_memory(graph: Graph) -> Graph:
    return Rewriter(graph).replace_nodes(Segment, _planned)


def _planned(segment: Segment) -> Segment:
    users = Uses(Graph(segment.inputs, segment.nodes, segment.results)).users
    results = set(segment.results)
    slot_of: dict[Value, _Slot] = {}
    free: list[_Slot] = []
    dead: list[_Slot] = []
    for place, node in enumerate(segment.nodes):
        if node.output not in results and node.output not in slot_of:
            slot_of[node.output] = _take(free, node.output.size * node.output.dtype.itemsize)
        dead += [slot_of[v] for v in node.inputs if v in slot_of and users[v][-1] is node]
        if not any(place in group[:-1] for group in segment.interleaved):
            free, dead = free + dead, []
    starts: dict[_Slot, Dim] = {}
    end: Dim = 0
    for slot in dict.fromkeys(slot_of.values()):
        starts[slot] = end
        end += _largest([dims.ceildiv(size, ALIGNMENT) for size in slot.sizes]) * ALIGNMENT
    offsets = {value: starts[slot] for value, slot in slot_of.items()}
    return replace(segment, offsets=offsets, arena_bytes=end)


def _take(free: list[_Slot], size: Dim) -> _Slot:
    """Take the last freed slot that looks big enough, which is the likeliest to be in cache."""
    wanted = dims.estimate(size, _TYPICAL_SIZE)
    fitting = [slot for slot in free if wanted <= slot.typical <= wanted * _MOST_WASTE]
    smaller = [slot for slot in free if slot.typical < wanted]
    slot = fitting[-1] if fitting else max(smaller, key=lambda each: each.typical, default=None)
    if slot is None:
        return _Slot().admit(size)
    free.remove(slot)
    return slot.admit(size)


def _is_plainly_within(a: Dim, b: Dim) -> bool:
    """Proofs about quotients and maxima are slow, and here they would only tidy the result."""
    is_plain = all(isinstance(atom, dims.Symbol) for atom in dims.atoms_of(b - a))
    return is_plain and dims.at_most(a, b)


def _largest(sizes: Sequence[Dim]) -> Dim:
    half = len(sizes) // 2
    return dims.Max(_largest(sizes[:half]), _largest(sizes[half:])) if half else sizes[0]
