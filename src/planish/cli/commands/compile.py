"""Compile a model to a file that starts quickly and needs no other.

`planish.load` and the other commands open it. It holds native code: trust it as a program.
"""

from __future__ import annotations

import argparse

from planish.cli import options
from planish.cli.spinner import busy, note
from planish.cli.status import Status
from planish.executable.saved.archive import is_archive
from planish.text import printable
from planish.tools.programs import compile_for_target

EXAMPLES = """\
planish compile model.onnx -o model.planish
planish compile model.onnx -o model.planish --target x86-64-v3 --shape input_ids=1,128
planish compile model.onnx -o model.planish --target aarch64-linux-gnu"""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_output(parser, "the file to write, best named *.planish")
    parser.add_argument(
        "--target",
        metavar="TRIPLE_OR_CPU",
        help="such as x86-64-v3, znver4 or aarch64-linux-gnu (default: this machine)",
    )
    options.add_shape(parser, "fix an input's shape, as in ids=1,128")
    options.add_paths(
        parser, "--inputs", "an example call, for a model whose structure depends on its inputs"
    )
    options.add_precision(parser)
    options.add_quantize(parser)
    options.add_device(parser)


def main(arguments: argparse.Namespace) -> Status:
    job, shapes = options.job_from(arguments, arguments.model), dict(arguments.shape)
    with busy("compiling"):
        program, target = compile_for_target(job, arguments.target, shapes, arguments.inputs)
    with busy("saving"):
        program.save(arguments.output)
    if not program._variants:
        note("the model's structure depends on its inputs; with no --inputs it compiles when run")
    if not is_archive(arguments.output):
        note("only planish.load runs the code of a file whose name does not end in .planish")
    size = arguments.output.stat().st_size / (1 << 20)
    print(printable(f"{arguments.output}: {size:.1f} MiB, for {target}"))
    return Status.success
