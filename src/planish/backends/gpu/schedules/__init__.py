"""Ways to spread a kernel over a GPU's programs and lanes."""

from __future__ import annotations

from planish.backends.gpu.schedules import attention, ordering, product, rows, scatter
from planish.backends.gpu.writer import Job, Plan
from planish.ir.reductions import Attend, Dot, anchor_of


def plans_for(job: Job) -> list[Plan]:
    """Return the plans that are worth compiling. Each is right for every size."""
    match job.kernel.kind, anchor_of(job.kernel.body):
        case "scan", _:
            return [ordering.scan(job)]
        case "sort", _:
            return [ordering.sort(job)]
        case "scatter", _:
            return [scatter.plan(job)]
        case _, Dot() as anchor if product.suits(job.kernel, anchor):
            return product.plans(job, anchor)
        case _, Attend() as anchor if attention.suits(job.kernel, anchor):
            return attention.plans(job, anchor)
    return rows.plans(job)
