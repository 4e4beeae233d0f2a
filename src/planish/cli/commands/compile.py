"""Compile a model to a file that starts quickly and needs no other.

`planish.load` and the other commands open it. It holds native code: trust it as a program.
If the name is libNAME.so, libNAME.a or NAME.dll, it is a C library that needs no Python.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from planish.cli import options
from planish.cli.spinner import busy, note
from planish.cli.status import Status
from planish.errors import InputError
from planish.executable.saved.archive import is_archive
from planish.export import library_name
from planish.text import printable
from planish.tools.programs import compile_for_target, compile_to_library

EXAMPLES = """\
planish compile model.onnx -o model.planish
planish compile model.onnx -o model.planish --target x86-64-v3 --shape input_ids=1,128
planish compile model.onnx -o model.planish --target aarch64-linux-gnu
planish compile model.onnx -o libmodel.so --target x86-64-v3,x86-64-v4
planish compile model.onnx -o model.dll --target x86-64-v3"""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_output(parser, "the file to write: *.planish, libNAME.so, libNAME.a or NAME.dll")
    parser.add_argument(
        "--target",
        type=lambda text: [name.strip() for name in text.split(",")],
        action="extend",
        default=[],
        metavar="TRIPLE_OR_CPU",
        help="such as x86-64-v3, znver4 or aarch64-linux-gnu; a C library may have several "
        "(default: this machine)",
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
    path, targets = arguments.output, arguments.target
    if library_name(path):
        with busy("compiling"):
            header, target = compile_to_library(job, path, targets, shapes, arguments.inputs)
        return _report(path, f"{target}, with {header}")
    if len(targets) > 1:
        raise InputError("only a C library, such as libNAME.so, can have several targets")
    with busy("compiling"):
        program, target = compile_for_target(
            job, next(iter(targets), None), shapes, arguments.inputs
        )
    with busy("saving"):
        program.save(path)
    if not program._variants:
        note("the model's structure depends on its inputs; with no --inputs it compiles when run")
    if not is_archive(path):
        note("only planish.load runs the code of a file whose name does not end in .planish")
    return _report(path, target)


def _report(path: Path, target: str) -> Status:
    print(printable(f"{path}: {path.stat().st_size / (1 << 20):.1f} MiB, for {target}"))
    return Status.success
