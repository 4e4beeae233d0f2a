"""Writes a program as a C library and its header."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from planish import progress
from planish.errors import InputError, ModelError
from planish.executable.cpu.target import Target
from planish.executable.signature import Feeds, Port, Source
from planish.export import memory
from planish.export.coverage import compile_likely_variants
from planish.export.driver import define_driver, host_needs
from planish.export.header import header_text
from planish.export.interface import Interface, Level, Linked
from planish.export.linux import toolchain
from planish.export.linux.processor import needed_features
from planish.export.module import HostModule
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.jit.compiler import compile_source
from planish.jit.program import Program
from planish.runtime.cpu.device import CpuDevice
from planish.runtime.variant import Variant
from planish.runtime.weights import digest_of
from planish.system.disk import replacing

_MOST_LISTED = 5


def write_library(
    path: Path,
    source: Source,
    targets: Sequence[Target],
    example: Feeds | None = None,
    precision: str | None = None,
    quantize: str | None = None,
) -> Path:
    """Write libNAME.so or libNAME.a, with code for each target. Return the path of NAME.h."""
    toolchain.check_request(path, targets)
    stem = path.stem.removeprefix("lib")
    name = re.sub(r"\W", "_", stem, flags=re.ASCII)
    if not name[:1].isalpha():
        raise InputError(f"a library is called libNAME{path.suffix}, and NAME starts with a letter")
    targets = sorted(dict.fromkeys(targets), key=lambda x: -len(needed_features(x)))
    tools, prefix = toolchain.find_tools("writing a C library"), f"planish_{name}"
    with TemporaryDirectory(prefix="planish-") as folder:
        builder = _Builder(toolchain.Library(tools, Path(folder), targets[0], prefix))
        levels = []
        for target in targets:
            program = compile_source(source, CpuDevice(None, target), precision, quantize)
            levels.append(builder.add_level(target, variants := _variants_of(program, example)))
        graph = variants[0].graph
        inputs, outputs = (
            _typed(program.inputs, graph.inputs),
            _typed(program.outputs, graph.outputs),
        )
        Interface(builder.module, name, levels, prefix, builder.library.data).define(
            inputs, outputs
        )
        progress.report("linking")
        builder.library.link(str(builder.module), path)
    header = path.with_name(f"{stem}.h")
    with replacing(header) as file:
        file.write(header_text(name, [*map(str, targets)], inputs, outputs).encode())
    return header


def _variants_of(program: Program, example: Feeds | None) -> Sequence[Variant]:
    names = [port.name for port in program.inputs]
    if program._variants:
        _check(program._variants[0], names)
        compile_likely_variants(program)
    elif example is None:
        raise ModelError(
            f"the model's structure depends on the shapes or values of its inputs {names}, so a "
            "library cannot hold every variant; fix them with --shape, or give --inputs"
        )
    if example is not None:
        program._compile_for(example)
    for variant in program._variants:
        _check(variant, names)
    return program._variants


def _check(variant: Variant, names: Sequence[str]) -> None:
    if needs := [*dict.fromkeys(host_needs(variant.graph))]:
        listed = "; ".join(needs[:_MOST_LISTED])
        raise ModelError(
            f"a C library takes and gives tensors of numbers. These need Python: {listed}"
        )
    for value in variant.graph.inputs:
        if value.name not in names:
            raise InputError(f"a C library cannot be fed the weight {value.name!r}")


def _typed(ports: Sequence[Port], values: Sequence[Value]) -> list[Port]:
    return [replace(port, dtype=x.dtype.numpy) for port, x in zip(ports, values, strict=True)]


class _Builder:
    def __init__(self, library: toolchain.Library) -> None:
        self.library, self.module = library, HostModule()
        self._offsets: dict[bytes, int] = {}
        memory.define_routines(self.module)

    def add_level(self, target: Target, variants: Sequence[Variant]) -> Level:
        library, linked, worker = self.library, [], None
        for variant in variants:
            name = f"drive_{self.module.fresh()}"
            weights = {value: self._add(x) for value, x in variant.weights.items()}
            driver = define_driver(self.module, name, variant.executable, weights)
            image = library.add_image(driver.image) if driver.image else None
            worker = library.add_image(driver.worker) if driver.worker else worker
            linked.append(Linked(name, image, self._add(driver.tables)))
        return Level(target, worker, linked)

    def _add(self, array: Array) -> int:
        """Levels and variants share the weights that they lay out alike."""
        if (digest := digest_of(array)) not in self._offsets:
            self._offsets[digest] = self.library.add_data(array)
        return self._offsets[digest]
