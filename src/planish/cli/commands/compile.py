"""Compile a model to a file that starts quickly and needs no other.

`planish.load` and the other commands open it. It holds native code: trust it as a program.
"""

from __future__ import annotations

import argparse
import sys

from planish.cli import options
from planish.cli.spinner import busy
from planish.cli.status import Status
from planish.data.feeds.files import read_inputs
from planish.errors import InputError
from planish.executable.cpu.target import named_target
from planish.frontends import read
from planish.jit.compiler import compile_source
from planish.jit.devices import open_device
from planish.runtime.cpu.device import CpuDevice
from planish.text import printable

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
    if arguments.target is None:
        device = open_device(arguments.device, arguments.threads)
    elif arguments.device == "cpu":
        device = CpuDevice(arguments.threads, named_target(arguments.target))
    else:
        raise InputError(f"--target names a CPU, so it cannot go with --device {arguments.device}")
    with busy("compiling"):
        source = read(arguments.model, dict(arguments.shape), None)
        program = compile_source(source, device, arguments.precision, arguments.quantize)
        if arguments.inputs:
            program._compile_for(read_inputs(arguments.inputs, source.inputs, source.overridable))
    with busy("saving"):
        program.save(arguments.output)
    if not program._variants:
        note = "the model's structure depends on its inputs; with no --inputs it compiles when run"
        print(f"planish: {note}", file=sys.stderr)
    where = device.target if isinstance(device, CpuDevice) else device.name
    size = arguments.output.stat().st_size / (1 << 20)
    print(printable(f"{arguments.output}: {size:.1f} MiB, for {where}"))
    return Status.success
