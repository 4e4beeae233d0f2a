"""Writes a program as a C library and its header."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from planish import progress
from planish.errors import InputError, ModelError
from planish.executable.cpu.target import Target
from planish.executable.signature import Feeds, Port, Source, refuse_variables
from planish.export import library_name, memory, systems
from planish.export.coverage import TooManyVariantsError, other_examples
from planish.export.driver import define_driver, host_needs
from planish.export.header import header_text
from planish.export.interface import Interface, Level, Linked
from planish.export.module import HostModule
from planish.export.processor import needed_features
from planish.export.toolchain import Library, find_tools
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.jit.compiler import compile_source
from planish.jit.feeds import accept
from planish.jit.program import Program
from planish.runtime.cpu.device import CpuDevice
from planish.runtime.cpu.loader import ForeignCodeError
from planish.runtime.variant import Variant
from planish.runtime.weights import digest_of
from planish.system.disk import replacing

_MOST_LISTED = 5


def write_library(
    path: Path,
    source: Source,
    target_names: Sequence[str] = (),
    example: Feeds | None = None,
    precision: str | None = None,
    quantize: str | None = None,
) -> tuple[Path, list[Target]]:
    """Write a library with code for each target. Return the path of NAME.h, and the targets."""
    refuse_variables(source, "be a C library")
    stem, kind = library_name(path) or ("", "")
    targets = sorted(
        systems.targets_for(kind, target_names), key=lambda x: -len(needed_features(x))
    )
    name = re.sub(r"\W", "_", stem, flags=re.ASCII)
    if not name[:1].isalpha():
        raise InputError(f'a library\'s name starts with a letter, after any "lib": {path.name}')
    tools, prefix = find_tools("writing a C library"), f"planish_{name}"
    with TemporaryDirectory(prefix="planish-") as folder:
        library = systems.new_library(tools, Path(folder), targets[0], prefix)
        builder, levels = _Builder(library, systems.new_module(targets[0])), list[Level]()
        for target in targets:
            program = compile_source(source, CpuDevice(None, target), precision, quantize)
            if not levels:
                examples, is_complete = _examples_for(program, example)
            levels.append(builder.add_level(target, variants := _variants_for(program, examples)))
        inputs = _described(program.inputs, [x.graph.inputs for x in variants])
        outputs = _described(program.outputs, [x.graph.outputs for x in variants])
        interface = Interface(builder.module, name, levels, prefix, library.data)
        interface.define(inputs, outputs, is_complete=is_complete)
        progress.report("linking")
        library.link(builder.module, path)
    header = path.with_name(f"{stem}.h")
    with replacing(header) as file:
        file.write(header_text(name, [*map(str, targets)], inputs, outputs).encode())
    return header, targets


def _examples_for(program: Program, given: Feeds | None) -> tuple[Sequence[Feeds], bool]:
    """Return calls for the variants after the first, and whether they are all that it has."""
    examples = [] if given is None else [accept(given, program._source, program._device)]
    if program._variants:
        _check(first := program._variants[0], program)
        progress.report("looking for variants")
        try:
            return [*other_examples(program._source, first.graph, first.guards), *examples], True
        except TooManyVariantsError:
            if not examples:
                raise
    if not examples:
        raise ModelError(
            "the model's structure depends on the shapes or values of its inputs "
            f"{[port.name for port in program.inputs]}, so a library cannot hold every variant; "
            "fix them with --shape, or give --inputs"
        )
    return examples, False


def _variants_for(program: Program, examples: Sequence[Feeds]) -> list[Variant]:
    variants = dict.fromkeys(program._variants)
    for example in examples:
        with suppress(ForeignCodeError):  # A variant suits it, and is for another processor.
            program._specialise(example)
        variants |= dict.fromkeys(program._variants)  # A program may drop its oldest.
    for variant in variants:
        _check(variant, program)
    return [*variants]


def _check(variant: Variant, program: Program) -> None:
    if needs := [*dict.fromkeys(host_needs(variant.graph))]:
        listed = "; ".join(needs[:_MOST_LISTED])
        raise ModelError(
            f"a C library takes and gives tensors of numbers. These need Python: {listed}"
        )
    for value in variant.graph.inputs[len(program.inputs) :]:
        raise InputError(f"a C library cannot be fed the weight {value.name!r}")


def _described(ports: Sequence[Port], variants: Sequence[Sequence[Value]]) -> list[Port]:
    """A port promises no rank and no size that one of the variants does not keep to."""

    def describe(port: Port, values: Sequence[Value]) -> Port:
        shape = port.shape
        if shape is None or any(len(x.shape) != len(shape) for x in values):
            return replace(port, dtype=values[0].dtype.numpy, shape=None)
        sizes = (
            None if isinstance(size, int) and len({x.shape[axis] for x in values}) > 1 else size
            for axis, size in enumerate(shape)
        )
        return replace(port, dtype=values[0].dtype.numpy, shape=tuple(sizes))

    return [describe(port, [x[place] for x in variants]) for place, port in enumerate(ports)]


class _Builder:
    def __init__(self, library: Library, module: HostModule) -> None:
        self.library, self.module = library, module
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
