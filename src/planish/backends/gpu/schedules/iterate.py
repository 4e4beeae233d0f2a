"""Walks, such as those down decision trees. A program stops once none of its lanes moves."""

from __future__ import annotations

from planish.backends.gpu.codegen.emitter import Emitter, flattened
from planish.backends.gpu.codegen.writer import Writer
from planish.backends.gpu.job import KernelJob
from planish.executable.gpu.candidates import Candidate
from planish.ir import dims
from planish.ir.dtypes import DType

_WIDTH = 128


def candidate(job: KernelJob) -> Candidate:
    kernel, writer = job.kernel, Writer(job)
    *rows, state, along = kernel.indices
    flat, (target, body, start) = flattened([*rows, along], kernel.target, kernel.body, along)
    emitter = Emitter(writer)
    [chunk] = emitter.program(programs := dims.ceildiv(flat.extent, _WIDTH))
    emitter, shape = emitter.spanning(flat, 1, _WIDTH, chunk), (1, _WIDTH)
    zeros = writer.filled(writer.body, shape, 0, job.index_type)
    states = writer.variable(writer.body, f"{zeros} + {emitter.dim(start)}", shape)
    left = writer.filled(writer.body, (), kernel.steps, DType.int32)
    writer.wait_for_memory()
    with writer.body.nested("while {} > 0", left) as block:
        before = states.inside(block)
        after = writer.as_index(emitter.given(state, before, live := emitter.live(flat)).of(body))
        after = (after if live is None else emitter.choose(live, after, before)).inside(block)
        moves = writer.let("lanes.highest(({} != {}).to(tl.int32))", after, before, shape=())
        block.do("{0} = ({0} - 1) * {1}", left, moves)
        block.do("{} = {}", states, writer.broadcast(after, shape))
    emitter.store(target, states)
    return Candidate((writer.finish(programs, warps=4, prefetches=False),))
