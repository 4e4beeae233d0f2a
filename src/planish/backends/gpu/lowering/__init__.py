"""A segment as launches of kernels, of which as few as possible differ."""

from __future__ import annotations

from functools import partial

from planish.backends.gpu.lowering.arguments import with_arguments
from planish.backends.gpu.lowering.slices import SlicedLaunch, sliced
from planish.backends.gpu.lowering.updates import launches_with_updates
from planish.backends.state import launches_of
from planish.ir.graph import Segment


def lowered(segment: Segment) -> list[SlicedLaunch]:
    launches = launches_of(segment, partial(launches_with_updates, arena=segment.offsets))
    return with_arguments([*map(sliced, launches)], prepares=segment.prepares)
