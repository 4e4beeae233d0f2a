"""Candidates that call cuBLASLt or cuDNN, and then run what is left as a generated epilogue."""

from __future__ import annotations

from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.libraries import attention, convolution, matmul
from planish.executable.gpu.candidates import Candidate
from planish.ir.reductions import Attend, Dot, anchor_of


def library_candidates(job: KernelJob) -> list[Candidate]:
    if job.target.backend == "cuda" and job.kernel.kind == "map":
        match anchor_of(job.kernel.body):
            case Dot() as dot:
                return matmul.candidates(job, dot) or convolution.candidates(job, dot)
            case Attend() as attend:
                return attention.candidates(job, attend)
    return []
