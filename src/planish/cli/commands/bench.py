"""Measure latency, throughput, compile time and peak memory.

Each engine runs in a process of its own, and they take turns. With --baseline
the output is Markdown for a pull request, with a verdict that allows for noise.

Exits with 1 on a regression, and with 3 if another engine could not run.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from planish.cli import options
from planish.cli.spinner import busy
from planish.cli.status import Status
from planish.errors import InputError
from planish.frontends import read
from planish.system.cores import usable_cores
from planish.system.machine import processor
from planish.tools.accuracy.trial import Question
from planish.tools.speed import tables
from planish.tools.speed.cases import blank_record, model_names, paired
from planish.tools.speed.measurement import measure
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
    options.add_quantize(parser)
    options.add_device(parser)


def main(arguments: argparse.Namespace) -> Status:
    if arguments.batch and arguments.inputs:
        raise InputError("--batch is for made-up inputs, so it cannot go with --inputs")
    baseline = arguments.baseline and Report.load(arguments.baseline)
    with busy("reading"):
        cases = {blank.case: (question, blank) for question, blank in _cases(arguments)}
    baseline = baseline and paired(baseline, [blank for _, blank in cases.values()])
    engines = list(dict.fromkeys(["planish", *arguments.against]))
    report = Report(processor(), [])
    for question, blank in cases.values():
        with busy(blank.model), options.blaming_made_up(arguments, question.feeds):
            report.records.extend(
                measure(question, blank, engines, arguments.rounds, arguments.seconds)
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
    for path, name in model_names(arguments.models).items():
        job, source = options.job_from(arguments, path), read(path, None, None)
        job = replace(job, threads=job.threads or usable_cores())
        for batch in arguments.batch or [1]:
            question = Question.of(job, options.inputs_from(arguments, source, batch))
            yield question, blank_record(name, question)
