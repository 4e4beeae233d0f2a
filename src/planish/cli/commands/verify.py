"""Check every output against another engine.

On a mismatch it says which side is nearer the truth, finds the first node that
diverges, and points to the first overflow or NaN.

Exits with 0 for a match, 1 for a mismatch, 2 for bad input, and 3 if the
reference could not run.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from planish.cli import options
from planish.cli.spinner import busy, print_lines
from planish.cli.status import Status
from planish.frontends import read
from planish.tools.accuracy.tolerances import Tolerance
from planish.tools.accuracy.verification import Verification
from planish.tools.engines.catalogue import usual_reference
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
    job = options.job_from(arguments, arguments.model)
    with busy("reading"):
        feeds = options.inputs_from(arguments, read(job.model, None, None), _BATCH)
    with EngineProcess(arguments.against or usual_reference(job.model)) as reference:
        tolerance = Tolerance(arguments.rtol, arguments.atol)
        verification = Verification(job, reference, tolerance, arguments.repro)
        version = f" {reference.version}" * (reference.name != "float64")
        print(f"planish on {job.device} against {reference.name}{version}")
        print(options.describe_inputs(arguments, feeds), flush=True)
        with options.blaming_made_up(arguments, feeds):
            print_lines("comparing", verification.run(feeds))
    return Status.success if verification.matches else Status.check_failed
