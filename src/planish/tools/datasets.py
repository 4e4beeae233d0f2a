"""Runs a model's file on a dataset, on this machine or on Ray."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from planish import progress
from planish.data.datasets.dataset import open_dataset
from planish.data.datasets.job import Workers, run_job
from planish.data.datasets.journal import Journal
from planish.executable.signature import refuse_variables
from planish.extras import needing
from planish.text import counted
from planish.tools.engines.job import Job
from planish.tools.programs import open_program


def run_dataset(
    job: Job,
    inputs: Sequence[str],
    folder: Path,
    batch_size: int,
    ray_address: str | None,
    note: Callable[[str], None],
) -> str:
    """Return a summary. An empty `ray_address` stands for whichever cluster Ray finds."""
    options = {"precision": job.precision, "device": job.device, "batch size": batch_size}
    journal = Journal(folder, job.model, options | {"quantize": job.quantize})
    if ray_address is not None:
        with needing("ray", "--ray"):
            from planish.data.datasets import ray
    # The machine that sends the work need have no GPU.
    program = open_program(job if ray_address is None else replace(job, device="cpu"))
    refuse_variables(program._source, "run on a dataset")
    dataset = open_dataset(inputs, program, batch_size, folder)
    for path in dataset.skipped:
        note(f"skipping {str(path)!r}, which is no part of the dataset")
    with contextlib.ExitStack() as stack:
        workers: Workers = partial(map, lambda part: part.run(program))
        if ray_address is not None:
            progress.report("connecting to Ray")
            cluster = ray.cluster(ray_address, program, job.device, job.threads, note)
            workers = stack.enter_context(cluster)
        kept = run_job(dataset, workers, journal)
    resumed = f", {kept} of them from the interrupted run" * bool(kept)
    return f"{dataset.size} in {counted(len(dataset.files), 'file')}{resumed}"
