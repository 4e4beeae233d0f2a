"""Scans and sorts, which run along a kernel's last index."""

from __future__ import annotations

from planish.backends.gpu.codegen.emitter import Emitter, flattened, stand_in
from planish.backends.gpu.codegen.writer import Writer, power_of_two
from planish.backends.gpu.plans import Job, Plan
from planish.backends.kernel import encoded
from planish.ir import dims, expr, scalar
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.reductions import Reduce
from planish.ir.scalar import Op
from planish.ir.terms import substitute


def _side(extent: Dim, most: int) -> int:
    return min(most, power_of_two(extent)) if isinstance(extent, int) else most


def scan(job: Job) -> Plan:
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
        finished = encoded(expr.cast(result, body.dtype), kernel.stored)
        emitter.store(target, emitter.given(result, running).of(finished))
        carried = emitter.apply(op, terms.dtype, carry, emitter.across(op, tile))
        chunk.block.do("{} = {}", carry, carried)
    return Plan((writer.finish(programs, warps=4),))


def sort(job: Job) -> Plan:
    """Each element counts those that go before it, and writes its index at that place."""
    kernel, writer = job.kernel, Writer(job)
    along = kernel.indices[-1]
    other = Index(-2, along.extent)
    mine, theirs = kernel.body, substitute(kernel.body, {along: other})
    low, high = (mine, theirs) if kernel.descending else (theirs, mine)
    goes_before = expr.select(expr.less(other, along), ~_is_less(high, low), _is_less(low, high))
    rank = Reduce(Op.add, (other,), expr.cast(goes_before, job.index_type))
    target = substitute(kernel.target, {along: expr.computed(rank, along.extent)})
    row, (target, index) = flattened(kernel.indices, target, expr.position(along))
    width = _side(along.extent, 128)
    height = _side(row.extent, 4096 // max(width, 32))
    emitter = Emitter(writer, most_lanes=width)
    [down] = emitter.program(programs := dims.ceildiv(row.extent, height))
    emitter = emitter.spanning(row, 0, height, down)
    emitter.store(target, emitter.of(index))
    return Plan((writer.finish(programs, warps=4),))


def _is_less(a: Expr, b: Expr) -> Expr:
    """NaN is greatest."""
    return (a < b) | (expr.is_nan(b) & ~expr.is_nan(a)) if a.dtype.is_float else a < b
