"""Check every output against another engine.

On a mismatch it says which side is nearer the truth, finds the first node that
diverges, and points to the first overflow or NaN.

Exits with 0 for a match, 1 for a mismatch, 2 for bad input, and 3 if the
reference could not run.
"""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Iterable
from pathlib import Path

from planish.cli import options
from planish.cli.spinner import busy
from planish.cli.status import Status
from planish.errors import InputError, PlanishError
from planish.frontends import read
from planish.frontends.formats import framework_of
from planish.text import counted, printable
from planish.tools.accuracy import report
from planish.tools.accuracy.tolerances import Tolerance
from planish.tools.accuracy.trial import Question, Trial
from planish.tools.engines.catalogue import usual_reference
from planish.tools.engines.job import EngineError, Job
from planish.tools.engines.process import EngineProcess

EXAMPLES = """\
planish verify model.onnx
planish verify model.onnx --inputs in.npz --against float64 --device cuda --repro fault/"""

_BATCH = 2
"""Of made-up inputs: a second item shows padding, and items that leak into each other."""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_inputs(parser)
    parser.add_argument(
        "--against",
        choices=["onnxruntime", "torch", "tensorflow", "float64"],
        help="the reference; float64 is planish's own evaluator in double precision "
        "(default: the format's own engine if it is installed, else float64)",
    )
    parser.add_argument(
        "--rtol",
        type=options.not_negative,
        metavar="X",
        help="the error allowed, relative to each value (default: suits the model's types)",
    )
    parser.add_argument(
        "--atol",
        type=options.not_negative,
        metavar="X",
        help="the error allowed besides (default: rtol times the output's largest magnitude)",
    )
    parser.add_argument(
        "--repro",
        type=Path,
        metavar="FOLDER",
        help="on a mismatch, write a small model.onnx and inputs.npz that show it",
    )
    options.add_precision(parser)
    options.add_device(parser)


def main(arguments: argparse.Namespace) -> Status:
    job = Job(
        arguments.model,
        device=arguments.device,
        threads=arguments.threads,
        precision=arguments.precision,
    )
    tolerance = Tolerance(arguments.rtol, arguments.atol)
    with busy("reading"):
        feeds = options.inputs_from(arguments, read(job.model, None, None), _BATCH)
    _check_folder(arguments)
    with EngineProcess(arguments.against or usual_reference(job.model)) as reference:
        version = f" {reference.version}" * (reference.name != "float64")
        _say([f"planish on {job.device} against {reference.name}{version}"])
        _say([options.describe_inputs(arguments, feeds)])
        try:
            with busy("comparing"):
                trial = Trial.of(Question.of(job, feeds), reference, tolerance)
        except EngineError as error:
            advice = "\n`--against float64` needs no other engine" * (reference.name != "float64")
            raise EngineError(f"{error}{advice}") from None
        if reference.optimiser_failure:
            _say([f"note: {reference.optimiser_failure}"])
        print(f"\n{report.comparison_table(trial.comparisons)}\n")
        _say(report.faults_of(trial.comparisons))
        _consult_float64(trial, reference.name)
        if not trial.wrong:
            print(f"match: {counted(len(trial.ours.outputs), 'output')} within tolerance")
            return Status.success
        try:
            _locate(trial, reference, tolerance, arguments)
        except PlanishError as error:
            _say([f"The search could not go on: {error}"])
    print(f"mismatch: {len(trial.wrong)} of {counted(len(trial.ours.outputs), 'output')}")
    return Status.check_failed


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line), flush=True)


def _check_folder(arguments: argparse.Namespace) -> None:
    """Models and inputs are often named as a reproducer's files are."""
    if (folder := arguments.repro) is None or not folder.exists():
        return
    if not folder.is_dir() or any(folder.iterdir()):
        raise InputError(f"--repro needs a new or an empty folder, and {str(folder)!r} is neither")


def _consult_float64(trial: Trial, reference: str) -> None:
    if reference == "float64":
        _say(trial.theirs.hazards)
    elif trial.wrong or not all(each.is_finite for each in trial.comparisons):
        try:
            with EngineProcess("float64") as judge, busy("computing in float64"):
                truth = trial.question.put_to(judge)
        except EngineError as error:
            _say([f"note: {error}"])
        else:
            _say([*report.nearer_the_truth(trial, truth, reference), *truth.hazards])


def _locate(
    trial: Trial, reference: EngineProcess, tolerance: Tolerance, arguments: argparse.Namespace
) -> None:
    # It imports all of onnx, which a match has no need to wait for.
    from planish.tools.accuracy.divergence import INPUTS_FILE, MODEL_FILE, Search

    if framework_of(arguments.model) == "saved":
        _say(["To find the first node that diverges, verify the model that this was saved from."])
        return
    if framework_of(arguments.model):
        _say(["The first node that diverges is looked for only in ONNX models."])
        return
    search = Search(trial, reference, tolerance)
    with busy("searching"):
        found = search.first_divergence()
    if found is None:
        return
    _say([f"The first node that diverges is {report.named([found.node])}."])
    _say(f"  {fault}" for fault in report.faults_of([found.comparison]))
    with busy("searching"):
        part = search.smallest_part(found)
    if part is None:
        _say(["It diverges only in the whole model, so there is no smaller one that shows it."])
        return
    if len(part.suspects) == 1:
        _say(["It also diverges alone, on the reference's inputs."])
    else:
        _say(
            [
                "Alone it is right, so the fault is in fusing these nodes, or an error grows "
                f"through them: {report.named(part.suspects)}."
            ]
        )
    if (folder := arguments.repro) is None:
        _say(["Add --repro FOLDER to write a small model that shows this."])
        return
    folder.mkdir(parents=True, exist_ok=True)
    search.write(part, folder)
    command = ["planish", "verify", folder / MODEL_FILE, "--inputs", folder / INPUTS_FILE]
    command += ["--against", reference.name]
    for flag in ("device", "threads", "precision", "rtol", "atol"):
        if (value := vars(arguments)[flag]) not in (None, "cpu"):
            command += [f"--{flag}", value]
    _say([f"To see it in {counted(len(part.nodes), 'node')}: {shlex.join(map(str, command))}"])
