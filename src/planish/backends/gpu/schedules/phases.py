"""Sub-pixel convolutions, as a batch of matmuls with one for each phase."""

from __future__ import annotations

from dataclasses import replace

from planish.backends.gpu.codegen.emitter import Emitter, flattened
from planish.backends.gpu.codegen.writer import Tile
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.passes.upsampling import unfolded_sums
from planish.backends.gpu.schedules.matmul import Matmul
from planish.ir import dims
from planish.ir.dims import Index
from planish.ir.expr import Expr
from planish.ir.reductions import Dot, Reduce, anchor_of
from planish.ir.terms import substitute, walk


def with_phases_apart(job: KernelJob) -> KernelJob:
    """Where the weights depend on `index % n` alone, make that an index of its own."""
    kernel, dot = job.kernel, anchor_of(job.kernel.body)
    if kernel.kind != "map" or not isinstance(dot, Dot):
        return job
    for index, count in (x.children for x in walk(dot.right) if isinstance(x, dims.Mod)):
        if index in dot.roles(kernel.indices).batch and dims.mod(index.extent, count) == 0:
            pixel = Index(index.number, index.extent // count)
            phase = Index(-8 - index.number, count)
            weight = substitute(dot.right, {index: pixel * count + phase})
            if isinstance(count, int) and pixel not in weight.variables:
                return with_phases_apart(replace(job, kernel=kernel.split(index, pixel, phase)))
    return job


def sub_pixel(job: KernelJob, dot: Dot) -> Matmul | None:
    """Return the matmul of a kernel that `fold_upsampling` made."""
    return _SubPixel(job, dot) if unfolded_sums(job.kernel.body) else None


class _SubPixel(Matmul):
    def result(self, emitter: Emitter, sums: list[Tile]) -> Tile:
        """Only a tile that holds an infinity adds the unfolded terms, and it does so in place."""
        totals: dict[Expr, Tile] = dict(zip(self.dots, sums, strict=True))
        for choice, unfolded in unfolded_sums(self.body).items():
            total = totals[choice.otherwise]
            _add_where_infinite(emitter, total, unfolded)
            emitter = emitter.given(choice, total)
        return super().result(emitter, sums)


def _add_where_infinite(emitter: Emitter, total: Tile, terms: Reduce) -> None:
    writer, is_infinite = emitter.writer, f'tl.abs({total}) == float("inf")'
    depth, [term] = flattened(terms.over, terms.body)
    with (
        total.block.nested("if lanes.highest(tl.where({}, 1, 0)) > 0", is_infinite) as branch,
        writer.loop(branch, 0, emitter.dim(depth.extent)) as step,
    ):
        addend = emitter.given(depth, step).of(term)
        step.block.do("{0} = tl.where({1}, {0} + {2}, {0})", total, is_infinite, addend)
