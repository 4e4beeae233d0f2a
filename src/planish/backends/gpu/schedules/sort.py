"""A stable merge sort along a kernel's last index, in which each element finds its own place.

First it counts those of its block that go before it, which is all that a short row needs. Then each
pass makes one sorted run of several, and an element does that counting by binary search.
"""

from __future__ import annotations

from dataclasses import replace

from planish.backends.gpu.codegen.arithmetic import type_name
from planish.backends.gpu.codegen.emitter import Emitter, flattened
from planish.backends.gpu.codegen.writer import Tile, Writer, power_of_two
from planish.backends.gpu.job import KernelJob
from planish.executable.gpu.candidates import Candidate, Routine
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index, Symbol
from planish.ir.expr import Expr
from planish.ir.reductions import Reduce
from planish.ir.scalar import Op
from planish.ir.terms import substitute
from planish.numerics.ordering import sort_key

_LONGEST_COUNTED = 512
_BLOCK = 64
_WAYS = 8
"""How many runs a pass makes one."""

_RUN = Symbol("run", False)
"""How long the runs are that a pass merges."""
_HALF = Symbol("half", False)
"""Which half of scratch holds them. Passes go back and forth between the two."""


def candidate(job: KernelJob) -> Candidate:
    length = job.kernel.indices[-1].extent
    if isinstance(length, int) and length <= _LONGEST_COUNTED:
        return Candidate((_Pass(job).count(max(length, 1)),))
    routines, merge, run = [_Pass(job).count(_BLOCK)], _Pass(job).merge(), _BLOCK
    while run < (length if isinstance(length, int) else job.index_type.limits[1]):
        known = {_RUN: run, _HALF: (len(routines) - 1) % 2}
        sizes = tuple(substitute(size, known) for size in merge.sizes)
        routines.append(replace(merge, programs=substitute(merge.programs, known), sizes=sizes))
        run *= _WAYS
    word = job.index_type.itemsize
    count = dims.extent_of(job.kernel.indices) * _is_over(length, _BLOCK)
    return Candidate(
        tuple(routines), scratch_bytes=2 * count * (word + max(word, _key(job).dtype.itemsize))
    )


def _is_over(length: Dim, limit: Dim) -> Dim:
    return dims.minimum(length // (limit + 1), 1)


def _key(job: KernelJob) -> Expr:
    return sort_key(job.kernel.body, job.kernel.descending)


class _Pass:
    """One routine, with a row of lanes for each element.

    Scratch holds two halves of indices, and then two of their keys.
    """

    def __init__(self, job: KernelJob) -> None:
        self.writer, self.needed = Writer(job, scratch=job.index_type), job.kernel.needed
        *outer, self.along = job.kernel.indices
        self.row, (self.target, self.key) = flattened(outer, job.kernel.target, _key(job))
        self.length = self.along.extent

    def count(self, block: int) -> Routine:
        along, other = self.along, Index(-2, block)
        start = along // block * block
        exists = expr.less(start + other, self.length)
        mine, theirs = self.key, expr.only_if(exists, substitute(self.key, {along: start + other}))
        goes_before = expr.select(expr.less(start + other, along), theirs <= mine, theirs < mine)
        rank = Reduce(Op.add, (other,), expr.cast(exists & goes_before, self.writer.job.index_type))

        width = min(128, power_of_two(block))
        emitter, at, live, programs = self._spread(self.length, 4096 // max(width, 32))
        emitter = replace(emitter, most_lanes=width).given(along, at, live)
        place = self.writer.let("{} + {}", emitter.dim(start), emitter.of(rank))
        if self.length == block:
            emitter.given(along, place, live).store(self.target, at)
        else:
            is_last = emitter.of(expr.at_most(self.length, block))
            self._put(emitter, 0, place, at, emitter.of(mine), live, is_last)
        return self.writer.finish(programs, warps=4)

    def merge(self) -> Routine:
        """Merge sorted runs, taking from each only as many elements as the whole sort needs."""
        writer, let = self.writer, self.writer.let
        needed = power_of_two(self.needed) if isinstance(self.needed, int) else self.needed
        kept = _RUN if needed is None else dims.minimum(_RUN, dims.maximum(needed, 1))
        taking_part = self.length // _RUN * kept + dims.minimum(self.length % _RUN, kept)
        emitter, at, live, programs = self._spread(taking_part, 256 // _WAYS)
        run, most, runs = map(emitter.dim, (_RUN, kept, dims.ceildiv(self.length, _RUN)))
        indices, keys = self._in_scratch(emitter, _HALF)
        own, offset = let("{} // {}", at, most), let("{} % {}", at, most)
        at = let("{} * {} + {}", own, run, offset)
        index, mine = (emitter.read(let("{} + {}", base, at), live) for base in (indices, keys))

        # Each column searches one run of the group, for how many of its keys go before this one.
        first = let("{0} // {1} * {1}", own, _WAYS)
        other = let("{} + {}", first, writer.lanes(_WAYS, 1))
        start = let("{} * {}", other, run)
        searches = let("{0} & ({1} < {2}) & ({1} != {3})", live, other, runs, own)
        limit = let("tl.minimum({}, {} - {})", most, emitter.dim(self.length), start)
        before_start = let("{} + {} - 1", keys, start)
        found = writer.filled(writer.body, other.shape, 0, writer.job.index_type)
        first_step = most if isinstance(needed, int) else run  # It must be a power of two.
        step = writer.variable(writer.body, first_step.name, ())
        with writer.body.nested("while {} > 0", step) as body:
            guess = let("{} + {}", found, step.inside(body))
            is_inside = let("{} & ({} <= {})", searches, guess, limit)
            theirs = emitter.read(let("{} + {}", before_start, guess), is_inside)
            order = "({0} < {1}) | (({0} == {1}) & {2})"
            goes_before = let(order, theirs, mine, let("{} < {}", other, own))
            body.do("{0} = tl.where({1} & {2}, {3}, {0})", found, is_inside, goes_before, guess)
            body.do("{0} = {0} >> 1", step)
        place = let("{} * {} + {} + {}", first, run, offset, emitter.across(Op.add, found))
        is_last = writer.condition("{} <= {}", runs, _WAYS)
        self._put(emitter, 1 - _HALF, place, index, mine, live, is_last)
        # A row that is one run already takes no programs.
        return writer.finish(programs * _is_over(self.length, _RUN), warps=4, prefetches=False)

    def _spread(self, count: Dim, height: int) -> tuple[Emitter, Tile, Tile, Dim]:
        """Take `count` elements of each row. Return also their numbers, their mask and the grid."""
        emitter, let = Emitter(self.writer), self.writer.let
        programs = dims.ceildiv(self.row.extent * count, height)
        flat = let("{} * {} + {}", *emitter.program(programs), height, self.writer.lanes(height, 0))
        row, at = (let(f"{{}} {sign} {{}}", flat, emitter.dim(count)) for sign in ("//", "%"))
        live = let("{} < {}", row, emitter.dim(self.row.extent))
        return emitter.given(self.row, row, live), at, live, programs

    def _in_scratch(self, emitter: Emitter, half: Dim) -> list[Tile]:
        """Return where the indices and the keys of each lane's row begin."""
        let, size = self.writer.let, emitter.dim(self.row.extent * self.length)
        pointer = f"tl.pointer_type({type_name(self.key.dtype)})"
        keys = let("(scratch + {0} + {0}).to({1})", size, pointer)
        start = emitter.dim(self.row * self.length)
        return [
            let("{} + {} * {} + {}", x, emitter.dim(half), size, start) for x in ("scratch", keys)
        ]

    def _put(
        self,
        emitter: Emitter,
        half: Dim,
        place: Tile,
        index: Tile,
        key: Tile,
        live: Tile,
        is_last: Tile,
    ) -> None:
        """The last pass writes the result, and the others write for the next."""
        let = self.writer.let
        emitter.given(self.along, place, let("{} & {}", live, is_last)).store(self.target, index)
        goes_on = let("{} & ~{}", live, is_last)
        for base, value in zip(self._in_scratch(emitter, half), (index, key), strict=True):
            emitter.write(let("{} + {}", base, place), value, goes_on)
