"""Non-maximum suppression. One program takes a row's best element, strikes out those that it
excludes while finding the next best, and repeats. Scratch holds the keys of those that are left."""

from __future__ import annotations

from planish.backends.gpu.codegen.emitter import Emitter, flattened
from planish.backends.gpu.codegen.writer import Block, Tile, Writer
from planish.backends.gpu.job import KernelJob
from planish.executable.gpu.candidates import Candidate
from planish.ir import dims, expr
from planish.ir.scalar import Op
from planish.ir.terms import substitute
from planish.numerics.ordering import sort_key

_WIDTH = 1024


def candidate(job: KernelJob) -> Candidate:
    kernel = job.kernel
    *outer, earlier, along = kernel.indices
    row, (target, body) = flattened(outer, kernel.target, kernel.body)
    value, length = substitute(body, {earlier: along}), along.extent
    key = sort_key(value, kernel.descending)
    struck_out = expr.const(key.dtype.limits[1], key.dtype)
    writer, programs = Writer(job, scratch=key.dtype), row.extent * dims.minimum(length, 1)
    let, emitter = writer.let, Emitter(writer)
    emitter = emitter.given(row, *emitter.program(programs))
    writer.wait_for_memory()
    none, count = emitter.of(struck_out), writer.as_index(emitter.dim(length))

    def sweep(block: Block, taken: Tile | None) -> Tile:
        """Return the position of the best that is left, or the row's length."""
        best = writer.filled(block, (1, _WIDTH), struck_out.value, key.dtype)
        places = writer.filled(block, (1, _WIDTH), 0, job.index_type)
        with writer.loop(block, 0, emitter.dim(dims.ceildiv(length, _WIDTH))) as chunk:
            lanes = emitter.spanning(along, 1, _WIDTH, chunk)
            at, live = lanes.dim(along), lanes.live(along)
            address = let("scratch + {}", lanes.dim(row * length + along))
            if taken is None:
                keys = lanes.of(expr.select(expr.is_nan(value), struck_out, key))
            else:
                is_excluded = lanes.given(earlier, taken).of(expr.is_nan(body))
                goes = let("{} | ({} == {})", is_excluded, at, taken)
                keys = lanes.choose(goes, none, lanes.read(address, live))
            lanes.write(address, keys, live)
            keys = lanes.or_else(keys, along, struck_out)
            is_better = let("{} < {}", keys, best.inside(chunk.block))
            chunk.block.do("{0} = tl.where({1}, {2}, {0})", places, is_better, at)
            chunk.block.do("{0} = tl.where({1}, {2}, {0})", best, is_better, keys)
        block.do("tl.debug_barrier()")
        is_best = let("({0} == {1}) & ({0} != {2})", best, emitter.across(Op.min, best), none)
        first = emitter.across(Op.min, emitter.choose(is_best, places, count))
        return let("lanes.highest({})", first, shape=())

    taken = writer.variable(writer.body, sweep(writer.body, None).name, ())
    needed = length if kernel.needed is None else dims.minimum(kernel.needed, length)
    with writer.loop(writer.body, 0, emitter.dim(needed)) as step:
        exists = writer.condition("{} < {}", taken.inside(step.block), count)
        emitter.given(along, step).store(target, emitter.choose(exists, taken, -1))
        with step.block.nested("if {}", exists) as block:
            block.do("{} = {}", taken, sweep(block, taken.inside(block)))
    routine = writer.finish(programs, warps=8, prefetches=False)
    return Candidate((routine,), scratch_bytes=row.extent * length * key.dtype.itemsize)
