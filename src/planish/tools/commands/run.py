"""Compile a model and run it once.

Prints a line about each output, and with --output saves them all.
"""

from __future__ import annotations

import argparse

import numpy as np

from planish.frontends import read
from planish.ir.dtypes import Array
from planish.tools import options
from planish.tools.programs import open_program
from planish.tools.spinner import busy
from planish.tools.status import Status
from planish.tools.text import table
from planish.tools.values import describe, save_npz, tensors_in, widened

EXAMPLES = """\
planish run model.onnx --inputs in.npz --output out.npz
planish run model.onnx --inputs input_ids=ids.npy attention_mask=mask.npy --device cuda"""

_MOST_SHOWN = 6


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_inputs(parser)
    parser.add_argument(
        "-o", "--output", type=options.writable, metavar="FILE", help="save the outputs as .npz"
    )
    options.add_precision(parser)
    options.add_device(parser)


def main(arguments: argparse.Namespace) -> Status:
    with busy("reading"):
        feeds = options.inputs_from(arguments, read(arguments.model, None, None))
    if feeds and not arguments.inputs:
        print(options.describe_inputs(arguments, feeds), flush=True)
    with busy("compiling"):
        program = open_program(
            arguments.model, arguments.device, arguments.threads, arguments.precision
        )
        results = program.run(feeds)
    if arguments.output:
        save_npz(arguments.output, results)
    rows = [(name, describe(x.dtype, x.shape), _glimpse(x)) for name, x in tensors_in(results)]
    print(table(rows, "<<<"))
    return Status.success


def _glimpse(array: Array) -> str:
    array = widened(array)
    shown = [
        f"{x:.6g}" if isinstance(x, float) else repr(x) for x in array.flat[:_MOST_SHOWN].tolist()
    ]
    text = " ".join(shown + ["..."] * (array.size > _MOST_SHOWN))
    if array.dtype.kind == "f" and (count := np.count_nonzero(~np.isfinite(array))):
        text += f"  ({count} NaN or infinite)"
    return text
