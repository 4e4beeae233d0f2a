"""Names the cases of a benchmark, and pairs them with those of a baseline."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from planish.data.values import describe_all, tensors_in
from planish.errors import InputError
from planish.tools.accuracy.trial import Question
from planish.tools.speed.records import Record, Report


def model_names(paths: Sequence[str]) -> dict[str, str]:
    """A model is named after its file, or a model.onnx after its folder, or else by its path."""
    files = {path: Path(os.path.abspath(path)) for path in paths}
    names = {path: x.parent.name if x.stem == "model" else x.stem for path, x in files.items()}
    alike = Counter(names.values())
    return {path: name if alike[name] == 1 else path for path, name in names.items()}


def blank_record(name: str, question: Question) -> Record:
    """Return the record of a case, with no engine and no figures yet."""
    job, feeds = question.job, question.feeds
    batch = next((len(x) for _, x in tensors_in(feeds) if x.ndim > 1), 1)
    return Record(name, batch, describe_all(feeds), "", "", job.device, job.threads or 0)


def paired(baseline: Report, cases: Sequence[Record]) -> Report:
    """Refuse a baseline with none of the cases. If each has one model, its name does not matter."""
    if len({x.model for x in cases}) == len({x.model for x in baseline.records}) == 1:
        records = [replace(each, model=cases[0].model) for each in baseline.records]
        baseline = replace(baseline, records=records)
    if {x.case for x in cases}.isdisjoint(x.case for x in baseline.records):
        raise InputError(
            f"nothing can be compared: the baseline has {_listed(baseline.records)}, "
            f"and this run has {_listed(cases)}"
        )
    return baseline


def _listed(records: Sequence[Record]) -> str:
    cases = {f"{r.model!r} on {r.device} ({r.inputs})": None for r in records}
    return "; ".join(cases) or "nothing"
