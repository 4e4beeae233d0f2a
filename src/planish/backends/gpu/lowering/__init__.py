"""A segment as launches of kernels, of which as few as possible differ."""

from __future__ import annotations

from planish.backends.gpu.lowering.arguments import with_arguments
from planish.backends.gpu.lowering.slices import SlicedLaunch, sliced
from planish.backends.gpu.passes.copies import paired_launches
from planish.backends.state import launches_of
from planish.ir.graph import Segment


def lowered(segment: Segment) -> list[SlicedLaunch]:
    launches = launches_of(segment, paired_launches)
    return with_arguments([*map(sliced, launches)], prepares=segment.prepares)
