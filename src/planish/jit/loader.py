"""From a saved file to a program. The compiler is imported only if the file's code will not do."""

from __future__ import annotations

import os
from functools import partial

from planish.errors import DeviceError
from planish.executable.saved.archive import Archive
from planish.frontends.saved import SavedSource
from planish.ir.graph import Graph
from planish.jit.devices import open_device
from planish.jit.program import Program
from planish.jit.saving import restore_variants
from planish.numerics.precision import Precision
from planish.rewrite.driver import optimise
from planish.runtime.device import Device


def load(
    path: str | os.PathLike[str], device: str | None = None, threads: int | None = None
) -> Program:
    """Open a file that `Program.save` wrote. It holds native code: trust it as you would a program.

    Where that code does not suit the machine or this release, the model is compiled again.

    Args:
        path: the file, which is memory-mapped. Replace it or delete it, but do not write into it.
        device: "cpu", "cuda" or "cuda:N"; by default, the kind that it was compiled for.
        threads: how many CPU threads a run uses; by default, what affinity and cgroup allow.
    """
    file = Archive(path)
    try:
        target = open_device(file["program"]["device"] if device is None else device, threads)
    except DeviceError as error:
        advice = f"; {file.name!r} also runs with the device 'cpu'" * (device is None)
        raise DeviceError(f"{error}{advice}") from None
    source, variants = SavedSource(file), restore_variants(file, target)
    precision = source.precision(target.multiplies_narrow)
    return Program(source, target, partial(_optimise, target), variants, precision)


def _optimise(device: Device, graph: Graph, precision: Precision | None) -> Graph:
    return optimise(graph, device.pipeline(precision))
