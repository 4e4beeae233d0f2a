"""Schedules: each maps one kind of kernel onto a GPU's programs and lanes."""

from __future__ import annotations

from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.schedules import (
    attention,
    depthwise,
    gemv,
    grouped,
    iterate,
    matmul,
    phases,
    rows,
    scan,
    scatter,
    sort,
    suppress,
)
from planish.executable.gpu.candidates import Candidate
from planish.ir.reductions import Attend, Dot, anchor_of


def candidates_for(job: KernelJob) -> list[Candidate]:
    """Return the candidates that are worth compiling. Each is right within its guards."""
    job = phases.with_phases_apart(job)
    match job.kernel.kind, anchor_of(job.kernel.body):
        case "scan", _:
            return [scan.candidate(job)]
        case "sort", _:
            return [sort.candidate(job)]
        case "suppress", _:
            return [suppress.candidate(job)]
        case "iterate", _:
            return [iterate.candidate(job)]
        case "scatter", _:
            return [scatter.candidate(job)]
        case _, Dot() as anchor if matmul.suits(job.kernel, anchor):
            special = phases.sub_pixel(job, anchor) or grouped.merged_groups(job, anchor)
            gemm = special or matmul.Matmul(job, anchor)
            gemvs = gemv.candidates(gemm)
            return gemvs + (matmul.candidates(gemm) if gemm.row.extent != 1 else [])
        case _, Dot() as anchor:
            return rows.candidates(job) + depthwise.candidates(job, anchor)
        case _, Attend() as anchor if attention.suits(job.kernel, anchor):
            return attention.candidates(job, anchor)
    return rows.candidates(job)
