"""Write an ONNX model in low precision, as standard ONNX.

Prints its size, speed and error before and after. The model itself is never changed. If the result
is much worse than the original, nothing is written and the exit status is 1.
"""

from __future__ import annotations

import argparse
import math
import sys

from planish.cli import options
from planish.cli.spinner import busy
from planish.cli.status import Status
from planish.quantization.onnx.budget import AccuracyError
from planish.quantization.onnx.pipeline import Report, quantize
from planish.quantization.onnx.ranges import METHODS
from planish.quantization.onnx.schemes import SCHEMES
from planish.text import counted, duration, memory, printable, table

EXAMPLES = """\
planish quantize model.onnx --to int8 -o int8.onnx
planish quantize model.onnx --to int8 -o int8.onnx --calibration photos.npz --max-error 0.1
planish quantize model.onnx --to int4 -o int4.onnx --block-size 64"""

_DEFAULTS = quantize.__kwdefaults__ or {}


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--to", choices=SCHEMES, required=True, help="the scheme")
    options.add_output(parser, "the file to write")
    options.add_paths(
        parser,
        "--calibration",
        "typical inputs; each file, such as an .npz, has a batch of all the model's inputs",
    )
    parser.add_argument(
        "--method",
        choices=METHODS,
        default=_DEFAULTS["method"],
        help="how the range of an activation is chosen (default: %(default)s)",
    )
    parser.add_argument(
        "--block-size",
        type=options.at_least(2),
        default=_DEFAULTS["block_size"],
        metavar="N",
        help="how many int4 or fp4 weights share a scale (default: %(default)s)",
    )
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="E",
        help="leave the most sensitive layers alone, until the relative error is at most this; "
        "inf accepts any error",
    )
    options.add_paths(
        parser,
        "--inputs",
        "like --calibration, but only to measure on (default: those, or made-up inputs)",
    )
    options.add_device(parser)


def main(arguments: argparse.Namespace) -> Status:
    try:
        with busy("quantising"):
            report = quantize(
                arguments.model,
                arguments.output,
                to=arguments.to,
                calibration=arguments.calibration or None,
                method=arguments.method,
                block_size=arguments.block_size,
                max_error=arguments.max_error,
                inputs=arguments.inputs or None,
                device=arguments.device,
                threads=arguments.threads,
            )
    except AccuracyError as error:
        print(f"planish: {error}", file=sys.stderr)
        return Status.check_failed
    layers = counted(len(report.quantized), "layer")
    print(printable(f"{arguments.output}: {layers} in {arguments.to}"))
    print(_comparison(report))
    if report.divergence is not None:
        print(f"logits: KL divergence {report.divergence:.3g}, or {_rise(report.divergence)}")
    if math.isinf(report.error):
        print("an output changed its shape, so it could not be compared: check it yourself")
    print(f"measured on {_measured_on(arguments)}")
    if report.kept:
        kept = counted(len(report.kept), "layer")
        print(f"\n{kept} kept, with the error that each causes alone:")
        print(table(((f"  {name}", f"{error:.3g}") for name, error in report.kept.items()), "<<"))
    return Status.success


def _rise(divergence: float) -> str:
    return f"about {math.expm1(min(divergence, 100)):.1%} more perplexity"


def _measured_on(arguments: argparse.Namespace) -> str:
    if arguments.inputs:
        return "--inputs"
    if arguments.calibration:
        return "the calibration data"
    return "made-up inputs; give --inputs for a real error"


def _comparison(report: Report) -> str:
    sizes = report.bytes_before, report.bytes_after
    times = report.seconds_before, report.seconds_after
    rows = [
        ("", "before", "after", ""),
        ("size", *map(memory, sizes), f"{sizes[0] / sizes[1]:.2f}x smaller"),
        ("time", *map(duration, times), f"{times[0] / times[1]:.2f}x the speed"),
        ("error", 0, f"{report.error:.3g}", f"cosine {report.cosine:.5f}"),
    ]
    return table(rows, "<>><")
