"""Measure latency, throughput, compile time and peak memory.

Each engine runs in a process of its own, and they take turns. With --baseline
the output is Markdown for a pull request, with a verdict that allows for noise.

Exits with 1 on a regression, and with 3 if another engine could not run.
"""

from __future__ import annotations

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from planish.cli import options
from planish.cli.spinner import busy
from planish.cli.status import Status
from planish.data.values import describe_all, tensors_in
from planish.errors import InputError
from planish.frontends import read
from planish.system.cores import usable_cores
from planish.system.machine import processor
from planish.tools.accuracy.trial import Question
from planish.tools.engines.job import Job
from planish.tools.speed import tables
from planish.tools.speed.race import race
from planish.tools.speed.records import Record, Report
from planish.tools.speed.regression import changes

EXAMPLES = """\
planish bench model.onnx --against onnxruntime openvino --batch 1 8
planish bench a.onnx b.onnx --json new.json --baseline old.json"""

_FEWEST_ROUNDS = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="the models' files")
    parser.add_argument(
        "--against",
        nargs="+",
        action="extend",
        default=[],
        choices=["onnxruntime", "openvino"],
        metavar="ENGINE",
        help="other engines to time: onnxruntime, openvino",
    )
    options.add_inputs(parser)
    parser.add_argument(
        "--batch",
        nargs="+",
        action="extend",
        type=options.at_least(1),
        metavar="N",
        help="batch sizes for made-up inputs (default: 1)",
    )
    parser.add_argument(
        "--rounds",
        type=options.at_least(_FEWEST_ROUNDS),
        default=10,
        metavar="N",
        help="the turns that each engine takes (default: 10)",
    )
    parser.add_argument(
        "--seconds",
        type=options.not_negative,
        default=3.0,
        metavar="S",
        help="how long each engine is timed on each model, over all rounds (default: 3)",
    )
    parser.add_argument("--json", type=options.writable, metavar="FILE", help="save the results")
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="compare with the --json of an earlier run"
    )
    parser.add_argument(
        "--threshold",
        type=options.not_negative,
        default=5.0,
        metavar="PERCENT",
        help="the least slowdown, beyond the noise, that is a regression (default: 5)",
    )
    options.add_precision(parser)
    options.add_device(parser)


def main(arguments: argparse.Namespace) -> Status:
    if arguments.batch and arguments.inputs:
        raise InputError("--batch is for made-up inputs, so it cannot go with --inputs")
    baseline = arguments.baseline and Report.load(arguments.baseline)
    with busy("reading"):
        cases = {blank.case: (question, blank) for question, blank in _cases(arguments)}
    if baseline:
        baseline = _renamed(baseline, {blank.model for _, blank in cases.values()})
    if baseline and not any(record.case in cases for record in baseline.records):
        raise InputError(
            f"nothing can be compared: the baseline has {_listed(baseline.records)}, "
            f"and this run has {_listed([blank for _, blank in cases.values()])}"
        )
    engines = list(dict.fromkeys(["planish", *arguments.against]))
    report = Report(processor(), [])
    for question, blank in cases.values():
        with busy(blank.model):
            report.records.extend(
                race(question, blank, engines, arguments.rounds, arguments.seconds)
            )
    if arguments.json:
        report.save(arguments.json)
    judged = (
        changes(report.records, baseline.records, arguments.threshold / 100) if baseline else []
    )
    print(tables.comparison(judged, report, baseline) if baseline else tables.results(report))
    if any(change.is_regression for change in judged):
        return Status.check_failed
    all_ran = all(record.latency_ms for record in report.records)
    return Status.success if all_ran else Status.reference_failed


def _cases(arguments: argparse.Namespace) -> Iterator[tuple[Question, Record]]:
    threads = arguments.threads or usable_cores()
    paths = list(dict.fromkeys(arguments.models))
    for path, name in zip(paths, _names(paths), strict=True):
        job = Job(path, device=arguments.device, threads=threads, precision=arguments.precision)
        source = read(path, None, None)
        for asked in arguments.batch or [1]:
            feeds = options.inputs_from(arguments, source, asked)
            batch = next((len(x) for _, x in tensors_in(feeds) if x.ndim > 1), 1)
            blank = Record(name, batch, describe_all(feeds), "", "", job.device, threads)
            yield Question.of(job, feeds), blank


def _names(paths: Sequence[str]) -> list[str]:
    """A model is named after its file, or a model.onnx after its folder, or else by its path."""
    files = [Path(os.path.abspath(path)) for path in paths]
    names = [file.parent.name if file.stem == "model" else file.stem for file in files]
    alike = Counter(names)
    return [name if alike[name] == 1 else path for name, path in zip(names, paths, strict=True)]


def _renamed(baseline: Report, names: set[str]) -> Report:
    """If each run is of one model, those two are compared whatever their files are called."""
    if len(names) > 1 or len({record.model for record in baseline.records}) > 1:
        return baseline
    [name] = names
    return replace(baseline, records=[replace(each, model=name) for each in baseline.records])


def _listed(records: Sequence[Record]) -> str:
    cases = {f"{r.model!r} on {r.device} ({r.inputs})": None for r in records}
    return "; ".join(cases) or "nothing"
