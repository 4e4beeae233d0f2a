"""Show what a model is, what becomes of it, and where its time goes.

Lists inputs, outputs, operators and anything unsupported, then each kernel with
the nodes fused in it, the host calls, and the size of the arena.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from planish import progress
from planish.cli import options
from planish.cli.spinner import busy
from planish.cli.status import Status
from planish.data.feeds.graphs import sizes_for
from planish.data.values import describe_all
from planish.errors import InputError, ModelError
from planish.executable.guards import Guards, NeedsExampleError
from planish.executable.signature import Source
from planish.frontends import read
from planish.ir.printer import format_graph
from planish.jit.compiler import precision_for
from planish.jit.devices import backend_for, open_device
from planish.jit.quantizing import quantized
from planish.rewrite.driver import stages
from planish.runtime.device import Device
from planish.runtime.variant import Variant
from planish.runtime.weights import prepare
from planish.system.machine import processor
from planish.text import printable
from planish.tools.inspection import report
from planish.tools.inspection.limits import measure_limits
from planish.tools.inspection.outline import Outline
from planish.tools.inspection.page import write_page
from planish.tools.inspection.plan import Plan
from planish.tools.inspection.profile import profile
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
        help="time each kernel, against the limits measured on this machine",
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
        device = open_device(arguments.device, arguments.threads)
        source = read(arguments.model, None, None)
        feeds = _example(arguments, source)
        built, _ = quantized(source, arguments.quantize).build(feeds)
        precision = precision_for(source, arguments.precision, device.multiplies_narrow)
        graphs = {"import": built} | dict(stages(built, backend_for(device).pipeline(precision)))
        graphs["last"] = graph = [*graphs.values()][-1]
    if arguments.ir is not None:
        if arguments.ir not in graphs:
            raise InputError(f"there is no pass {arguments.ir!r}; there are {', '.join(graphs)}")
        print(format_graph(graphs[arguments.ir]))
        return Status.success
    plan = Plan.of(graph, sizes_for(graph, feeds) if feeds else {}, outline)
    if arguments.code is not None:
        with busy("compiling"):
            listing = list(_listing(plan, device, arguments.code))
        print(*listing, sep="\n")
        return Status.success
    given = f", for {describe_all(feeds)}" if feeds else ""
    print(report.of_plan(plan), f"\nOn {device.name}{given}:", report.summary(plan), sep="\n")
    if arguments.profile or arguments.trace or arguments.html:
        _profile(arguments, outline, plan, device, feeds or {})
    return Status.success


def _example(arguments: argparse.Namespace, source: Source) -> dict[str, Any] | None:
    """Much can be shown of a model for which no inputs can be made up."""
    try:
        return options.inputs_from(arguments, source)
    except InputError as error:
        wanted = ("inputs", "shape", "profile", "trace", "html")
        if any(vars(arguments)[flag] for flag in wanted):
            raise
        try:
            source.build(None)
        except NeedsExampleError:
            raise error from None
        print(f"planish: {error}", file=sys.stderr)
        return None


def _listing(plan: Plan, device: Device, number: int) -> Iterator[str]:
    chosen = [step for step in plan.kernels if number in (step.number, _EVERY_KERNEL)]
    if number != _EVERY_KERNEL and not chosen:
        raise InputError(f"there is no kernel {number}; `planish inspect MODEL` lists them")
    compiled = backend_for(device).compile(plan.segments)
    sources: dict[object, str] = {
        node: source
        for segment, code in zip(plan.segments, compiled, strict=True)
        for node, source in zip(segment.nodes, code.listing(), strict=True)
    }
    comment = ";" if device.name == "cpu" else "#"
    first_with: dict[str, int] = {}
    for step in chosen:
        yield printable(f"{comment} kernel {step.number}, {step.kind}: {', '.join(step.origins)}")
        source = sources[step.node]
        first = first_with.setdefault(source, step.number)
        yield source if first == step.number else f"{comment} the same as kernel {first}\n"


def _profile(
    arguments: argparse.Namespace,
    outline: Outline,
    plan: Plan,
    device: Device,
    feeds: dict[str, Any],
) -> None:
    with busy("profiling"):
        executable = backend_for(device).lower(plan.graph, Guards())
        variant = Variant(executable, device, prepare(executable, device))
        progress.report("timing the kernels")
        times = profile(variant, feeds)
    if arguments.trace:
        write_trace(arguments.trace, plan, times)
    if arguments.profile or arguments.html:
        with busy("measuring this machine's limits"):
            limits = measure_limits(device, plan.graph)
        print(*report.of_profile(plan, times, limits), sep="\n")
        if arguments.html:
            setting = f"{device.name} on {processor()}; {describe_all(feeds)}"
            write_page(arguments.html, outline, plan, times, limits, setting)
