"""Opens or compiles the program for a model's file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import planish
from planish.data.feeds.files import read_inputs
from planish.errors import InputError
from planish.executable.cpu.target import named_target
from planish.executable.saved.archive import is_archive
from planish.frontends import read
from planish.jit.devices import open_device
from planish.jit.program import Program
from planish.runtime.cpu.device import CpuDevice
from planish.tools.engines.job import Job


def open_program(job: Job) -> Program:
    """A saved program runs its own code, unless the job asks for other code."""
    if is_archive(job.model) and (job.outputs, job.precision, job.quantize) == (None, None, None):
        return planish.load(job.model, job.device, job.threads)
    return planish.compile(
        job.model, job.device, None, job.outputs, job.precision, job.threads, job.quantize
    )


def compile_for_target(
    job: Job, target: str | None, shapes: Mapping[str, Sequence[int]], example: Sequence[str]
) -> tuple[Program, str]:
    """Return the program, and what it is for. `example` names the files of a call's inputs."""
    from planish.jit.compiler import compile_source  # Running a saved program needs no compiler.

    if target is None:
        device = open_device(job.device, job.threads)
    elif job.device == "cpu":
        device = CpuDevice(job.threads, named_target(target))
    else:
        raise InputError(f"--target names a CPU, so it cannot go with --device {job.device}")
    source = read(job.model, shapes, None)
    program = compile_source(source, device, job.precision, job.quantize)
    if example:
        program._compile_for(read_inputs(example, source.inputs, source.overridable))
    return program, str(device.target if isinstance(device, CpuDevice) else device.name)


def compile_to_library(
    job: Job,
    path: Path,
    targets: Sequence[str],
    shapes: Mapping[str, Sequence[int]],
    example: Sequence[str],
) -> tuple[Path, str]:
    """Write a C library. Return its header, and what it is for."""
    from planish.export.library import write_library

    if job.device != "cpu":
        raise InputError(f"a C library is for the CPU, so it cannot go with --device {job.device}")
    source = read(job.model, shapes, None)
    feeds = read_inputs(example, source.inputs, source.overridable) if example else None
    header, chosen = write_library(path, source, targets, feeds, job.precision, job.quantize)
    return header, ", ".join(map(str, chosen))
