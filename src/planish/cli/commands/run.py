"""Compile a model and run it: once, or on a whole dataset.

Prints a line about each output, and with --output saves them all. Parquet files, or a folder of
.npz files, are a dataset: each file's results go to one of the same name in the folder --output.
The same command resumes a job that was interrupted.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from planish.cli import options
from planish.cli.spinner import busy, note
from planish.cli.status import Status
from planish.data.datasets.dataset import is_dataset
from planish.data.values import describe, save_npz, tensors_in, widened
from planish.errors import InputError
from planish.frontends import read
from planish.ir.dtypes import Array
from planish.text import printable, table
from planish.tools.datasets import run_dataset
from planish.tools.programs import open_program

EXAMPLES = """\
planish run model.onnx --inputs in.npz --output out.npz
planish run model.onnx --inputs input_ids=ids.npy attention_mask=mask.npy --device cuda
planish run model.onnx --inputs rows.parquet --output results --ray"""

_MOST_SHOWN = 6


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_inputs(parser)
    parser.add_argument(
        "-o", "--output", metavar="PATH", help="a .npz file, or for a dataset a new folder"
    )
    parser.add_argument(
        "--batch-size",
        type=options.at_least(1),
        default=32,
        metavar="N",
        help="the most rows of a Parquet file in one call (default: 32)",
    )
    parser.add_argument(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="run a dataset on Ray, with --threads cores (default: 1) for each worker; with no "
        "address, on the cluster that Ray finds, or else on one started for the job",
    )
    options.add_precision(parser)
    options.add_quantize(parser)
    options.add_device(parser)


def main(arguments: argparse.Namespace) -> Status:
    feeds = None if arguments.ray is not None else _inputs_of_one_call(arguments)
    if feeds is None:
        _run_dataset(arguments)
    else:
        _run_once(arguments, feeds)
    return Status.success


def _inputs_of_one_call(arguments: argparse.Namespace) -> dict[str, Any] | None:
    with busy("reading"):
        source = read(arguments.model, None, None)
        if is_dataset(arguments.inputs, source):
            return None
        return options.inputs_from(arguments, source)


def _run_dataset(arguments: argparse.Namespace) -> None:
    if not arguments.inputs or not arguments.output or arguments.shape:
        raise InputError("a dataset needs --inputs and a folder for --output, and takes no --shape")
    job, folder = options.job_from(arguments, arguments.model), Path(arguments.output)
    with busy("running"):
        done = run_dataset(job, arguments.inputs, folder, arguments.batch_size, arguments.ray, note)
    print(printable(f"{folder}: {done}"))


def _run_once(arguments: argparse.Namespace, feeds: dict[str, Any]) -> None:
    try:
        output = arguments.output and options.writable(arguments.output)
    except argparse.ArgumentTypeError as error:
        raise InputError(f"argument -o/--output: {error}") from None
    if feeds and not arguments.inputs:
        print(options.describe_inputs(arguments, feeds), flush=True)
    with busy("compiling"):
        program = open_program(options.job_from(arguments, arguments.model))
        with options.blaming_made_up(arguments, feeds):
            results = program.run(feeds)
    if output:
        save_npz(output, results)
    rows = [(name, describe(x.dtype, x.shape), _preview(x)) for name, x in tensors_in(results)]
    print(table(rows, "<<<"))


def _preview(array: Array) -> str:
    array = widened(array)
    shown = [
        f"{x:.6g}" if isinstance(x, float) else repr(x) for x in array.flat[:_MOST_SHOWN].tolist()
    ]
    text = " ".join(shown + ["..."] * (array.size > _MOST_SHOWN))
    if array.dtype.kind == "f" and (count := np.count_nonzero(~np.isfinite(array))):
        text += f"  ({count} NaN or infinite)"
    return text
