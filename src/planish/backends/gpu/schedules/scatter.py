"""Scatters, in which many updates may go to one element.

Sums of words use the hardware's atomic add. Otherwise the updates to each element are chained into
a list, and the lane at its head combines them, which serves every type and operation.
"""

from __future__ import annotations

from planish.backends.gpu.codegen.emitter import Emitter, flattened, stand_in
from planish.backends.gpu.codegen.writer import Tile, Writer
from planish.backends.gpu.job import KernelJob
from planish.backends.kernel import combined, offset_of
from planish.executable.gpu.candidates import LENGTH, Candidate, Routine
from planish.ir import dims, expr
from planish.ir.scalar import Op

_LANES = 256
_SHAPE = (_LANES, 1)


def candidate(job: KernelJob) -> Candidate:
    kernel = job.kernel
    if kernel.op is Op.add and kernel.target.value.dtype.bits >= 32:
        return Candidate((_Updates(job).add(),))
    routines = _Updates(job).clear(), _Updates(job).link(), _Updates(job).combine()
    links = LENGTH + dims.extent_of(kernel.indices)
    return Candidate(routines, scratch_bytes=links * job.index_type.itemsize)


class _Updates:
    """One routine, with a lane for each update.

    Scratch holds the head of each element's list, and then each update's link; -1 ends a list.
    """

    def __init__(self, job: KernelJob) -> None:
        self.kernel, self.writer = job.kernel, Writer(job, scratch=job.index_type)
        self.index, (self.target, self.update) = flattened(
            job.kernel.indices, job.kernel.target, job.kernel.body
        )
        self.programs = dims.ceildiv(self.index.extent, _LANES)
        emitter = Emitter(self.writer)
        self.emitter = emitter.spanning(self.index, 0, _LANES, *emitter.program(self.programs))
        self.number = self.emitter.dim(self.index)
        # Substitution turns a target that is never written into a constant.
        is_written = isinstance(self.target, expr.Load)
        self.target = (
            self.target if is_written else expr.Load(job.kernel.buffers[0], (0,), expr.FALSE)
        )
        live = self.emitter.live(self.index, where=self.target.mask) or self.emitter.of(expr.TRUE)
        self.live = self.writer.broadcast(live, _SHAPE)

    def add(self) -> Routine:
        address = self.writer.broadcast(self.emitter.address(self.target), _SHAPE)
        update = self.emitter.of(self.update)
        self.writer.wait_for_memory()
        self.writer.body.do('tl.atomic_add({}, {}, {}, sem="relaxed")', address, update, self.live)
        return self._finish()

    def clear(self) -> Routine:
        self.emitter.write(self._head(), -1, self.live)
        return self._finish()

    def link(self) -> Routine:
        self.writer.wait_for_memory()
        swap = 'tl.atomic_xchg({}, {}, {}, sem="relaxed")'
        previous = self.writer.let(swap, self._head(), self.number, self.live)
        self.emitter.write(self._link(self.number), previous, self.live)
        return self._finish()

    def combine(self) -> Routine:
        emitter, writer, op = self.emitter, self.writer, self.kernel.op
        head = emitter.read(self._head(), self.live)
        leads = writer.let("{} & ({} == {})", self.live, head, self.number)
        own = self.number if op is None else writer.broadcast(emitter.of(self.update), _SHAPE)
        total = writer.variable(writer.body, own.name, _SHAPE)
        at = writer.variable(writer.body, self._after(self.number, leads).name, _SHAPE)
        with writer.body.nested("while lanes.highest({}) >= 0", at) as body:
            more = writer.let("{} >= 0", at.inside(body))
            if op is None:
                joined = writer.let("tl.maximum({}, {})", total, at.inside(body))
            else:
                update = emitter.given(self.index, at.inside(body), more).of(self.update)
                joined = emitter.apply(op, self.update.dtype, total.inside(body), update)
            body.do("{} = {}", total, emitter.choose(more, joined, total))
            body.do("{} = {}", at, self._after(at.inside(body), more))
        if op is None:
            result = emitter.given(self.index, total, leads).of(self.update)
        else:
            updates = stand_in(self.update.dtype)
            old = self.kernel.target
            leader = emitter.given(self.index, self.number, leads)
            leader = leader.given(updates, total).given(old, leader.of(self.target))
            result = leader.of(combined(self.kernel, updates))
        emitter.given(self.index, self.number, leads).store(self.target, result)
        return self._finish()

    def _head(self) -> Tile:
        address = self.writer.let("scratch + {}", self.emitter.dim(offset_of(self.target)))
        return self.writer.broadcast(address, _SHAPE)

    def _link(self, number: Tile) -> Tile:
        return self.writer.let("scratch + {} + {}", self.writer.size(LENGTH), number)

    def _after(self, number: Tile, live: Tile) -> Tile:
        return self.emitter.choose(live, self.emitter.read(self._link(number), live), -1)

    def _finish(self) -> Routine:
        return self.writer.finish(self.programs, warps=4)
