"""Sub-pixel convolutions, as a batch of matmuls with one for each phase."""

from __future__ import annotations

from dataclasses import replace

from planish.backends.gpu.job import KernelJob
from planish.ir import dims
from planish.ir.dims import Index
from planish.ir.reductions import Dot, anchor_of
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
