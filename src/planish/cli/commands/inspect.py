"""Show what a model is, what becomes of it, and where its time goes.

Lists inputs, outputs, operators and anything unsupported, then each kernel with
the nodes fused in it, the host calls, and the size of the arena.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

from planish.cli import options
from planish.cli.spinner import busy
from planish.cli.status import Status
from planish.data.values import describe_all
from planish.errors import InputError, ModelError
from planish.executable.signature import Source
from planish.frontends import read
from planish.system.machine import processor
from planish.text import printable
from planish.tools.inspection import report
from planish.tools.inspection.inspector import Inspector, needs_example
from planish.tools.inspection.limits import measure_limits
from planish.tools.inspection.outline import Outline
from planish.tools.inspection.page import write_page
from planish.tools.inspection.trace import write_trace

EXAMPLES = """\
planish inspect model.onnx
planish inspect model.onnx --ir fuse
planish inspect model.onnx --shape input_ids=8,128 --profile --html model.html"""

_EVERY_KERNEL = 0


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_inputs(parser)
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument(
        "--ir",
        nargs="?",
        const="last",
        metavar="PASS",
        help="print only the IR: as read (import), after a pass, or after the last (the default)",
    )
    shown.add_argument(
        "--code",
        nargs="?",
        const=_EVERY_KERNEL,
        type=options.at_least(1),
        metavar="N",
        help="print only the generated code: of kernel N, or of all",
    )
    shown.add_argument(
        "--profile",
        action="store_true",
        help="time each kernel and host call, against the limits measured on this machine",
    )
    parser.add_argument(
        "--trace", type=options.writable, metavar="FILE", help="write the times as a Chrome trace"
    )
    parser.add_argument(
        "--html",
        type=options.writable,
        metavar="FILE",
        help="write one page with the fused graph, a roofline plot and a table",
    )
    options.add_precision(parser)
    options.add_quantize(parser)
    options.add_device(parser)


def main(arguments: argparse.Namespace) -> Status:
    outline = Outline.of(arguments.model)
    is_overview = arguments.ir is None and arguments.code is None
    if not is_overview and (arguments.html or arguments.trace):
        raise InputError("--html and --trace cannot go with --ir or --code")
    if is_overview:
        print(*report.of_outline(outline), sep="\n", flush=True)
    if outline.unsupported:
        if not is_overview:
            raise ModelError(outline.unsupported)
        print("", *map(printable, outline.unsupported.splitlines()), sep="\n")
        return Status.bad_input
    with busy("compiling"):
        source = read(arguments.model, None, None)
        feeds = _example(arguments, source)
        inspector = Inspector(options.job_from(arguments, arguments.model), outline, source, feeds)
    if arguments.ir is not None:
        print(inspector.ir(arguments.ir))
    elif arguments.code is not None:
        with busy("compiling"):
            listing = list(inspector.code(arguments.code or None))
        print(*listing, sep="\n")
    else:
        given = f", for {describe_all(feeds)}" if feeds else ""
        print(
            report.of_breakdown(inspector.breakdown),
            f"\n\nOn {inspector.device.name}{given}:",
            sep="",
        )
        print(report.summary(inspector.breakdown))
        if arguments.profile or arguments.trace or arguments.html:
            _profile(arguments, outline, inspector)
    return Status.success


def _example(arguments: argparse.Namespace, source: Source) -> dict[str, Any] | None:
    """Much can be shown of a model for which no inputs can be made up."""
    try:
        return options.inputs_from(arguments, source)
    except InputError as error:
        wanted = ("inputs", "shape", "profile", "trace", "html")
        if any(vars(arguments)[flag] for flag in wanted) or needs_example(source):
            raise
        print(f"planish: {error}", file=sys.stderr)
        return None


def _profile(arguments: argparse.Namespace, outline: Outline, inspector: Inspector) -> None:
    breakdown, device = inspector.breakdown, inspector.device
    with busy("profiling"), options.blaming_made_up(arguments, inspector.feeds):
        times = inspector.profile()
    if arguments.trace:
        write_trace(arguments.trace, breakdown, times)
    if arguments.profile or arguments.html:
        with busy("measuring this machine's limits"):
            limits = measure_limits(device, breakdown.graph)
        print(*report.of_profile(breakdown, times, limits), sep="\n")
        if arguments.html:
            setting = f"{device.name} on {processor()}; {describe_all(inspector.feeds)}"
            write_page(arguments.html, outline, breakdown, times, limits, setting)
