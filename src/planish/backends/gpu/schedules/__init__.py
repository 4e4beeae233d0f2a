"""Ways to spread a kernel over a GPU's programs and lanes."""

from __future__ import annotations

from planish.backends.gpu.plans import Job, Plan
from planish.backends.gpu.schedules import (
    attention,
    depthwise,
    gemv,
    matmul,
    rows,
    scan,
    scatter,
    sort,
)
from planish.ir.reductions import Attend, Dot, anchor_of


def plans_for(job: Job) -> list[Plan]:
    """Return the plans that are worth compiling. Each is right for every size."""
    match job.kernel.kind, anchor_of(job.kernel.body):
        case "scan", _:
            return [scan.plan(job)]
        case "sort", _:
            return [sort.plan(job)]
        case "scatter", _:
            return [scatter.plan(job)]
        case _, Dot() as anchor if matmul.suits(job.kernel, anchor):
            sides = matmul.Product(job, anchor)
            by_vector = gemv.plans(sides) if sides.fields > 1 else []
            return by_vector + (matmul.plans(sides) if sides.row.extent != 1 else [])
        case _, Dot() as anchor:
            return rows.plans(job) + depthwise.plans(job, anchor)
        case _, Attend() as anchor if attention.suits(job.kernel, anchor):
            return attention.plans(job, anchor)
    return rows.plans(job)
