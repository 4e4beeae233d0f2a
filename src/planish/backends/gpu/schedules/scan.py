"""Scans, which run along a kernel's last index."""

from __future__ import annotations

from planish.backends.gpu.codegen.emitter import Emitter, flattened, stand_in
from planish.backends.gpu.codegen.writer import Writer, power_of_two
from planish.backends.gpu.job import KernelJob
from planish.backends.kernel import encoded
from planish.executable.gpu.candidates import Candidate
from planish.ir import dims, expr, scalar
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.scalar import Op


def _side(extent: Dim, most: int) -> int:
    return min(most, power_of_two(extent)) if isinstance(extent, int) else most


def candidate(job: KernelJob) -> Candidate:
    """A program sweeps along its rows, carrying the result so far from chunk to chunk."""
    kernel, writer = job.kernel, Writer(job)
    *outer, along = kernel.indices
    row, (target, body) = flattened(outer, kernel.target, kernel.body)
    assert kernel.op is not None and kernel.stored is not None
    op, terms = kernel.op, body
    if body.dtype is DType.bool:
        op, terms = Op.max if op in (Op.add, Op.max) else Op.min, expr.cast(body, DType.int32)
    width = _side(along.extent, 2048 if row.extent == 1 else 512)
    height = _side(row.extent, max(1, 512 // width))
    emitter = Emitter(writer)
    [down] = emitter.program(programs := dims.ceildiv(row.extent, height))
    emitter = emitter.spanning(row, 0, height, down)
    is_sum = op is Op.add and terms.dtype.is_float
    identity = expr.const(-0.0 if is_sum else scalar.identity(op, terms.dtype), terms.dtype)
    start = writer.broadcast(emitter.of(identity), (height, 1))
    carry = writer.variable(writer.body, start.name, start.shape)
    with writer.loop(writer.body, 0, emitter.dim(dims.ceildiv(along.extent, width))) as chunk:
        emitter = emitter.spanning(along, 1, width, chunk)
        tile = emitter.or_else(emitter.of(terms), along, identity).inside(chunk.block)
        tile = writer.broadcast(tile, (height, width))
        running = emitter.apply(op, terms.dtype, carry, writer.let("lanes.scan_{}({})", op, tile))
        result = stand_in(terms.dtype)
        finished = encoded(expr.cast(result, kernel.stored.compute), kernel.stored)
        emitter.store(target, emitter.given(result, running).of(finished))
        carried = emitter.apply(op, terms.dtype, carry, emitter.across(op, tile))
        chunk.block.do("{} = {}", carry, carried)
    return Candidate((writer.finish(programs, warps=4),))
