"""Makes the native call that runs a segment. For a tiny model, this is most of a run."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from struct import Struct
from typing import Any

import numpy as np

from planish.errors import ExecutionError
from planish.executable.cpu.abi import FAULT_TAG_STEP, Base, Header
from planish.executable.cpu.code import CpuCode
from planish.ir.dtypes import Array
from planish.ir.expr import Fault
from planish.ir.graph import Segment
from planish.runtime.cpu.loader import load
from planish.runtime.cpu.memory import DATA_FIELD, ZEROS, Allocator, Workspace, address_of
from planish.runtime.cpu.table import header, launch_table
from planish.runtime.cpu.threads import POOL
from planish.runtime.device import Tensors


class LoadedSegment:
    """A segment's code in executable memory, with its table of launches."""

    def __init__(self, segment: Segment, code: CpuCode, weights: Tensors, threads: int) -> None:
        self.code, self.threads, self._weights = code, threads, weights
        image = load(code.image)
        self.entry = image.function(code.entry, 2)
        self.run = image.function(code.run, 4, releases_gil=True)
        tensors = [*(x for x in segment.inputs if x not in weights), *segment.results]
        addresses = {value: address_of(x) for value, x in weights.items()}
        self._table = launch_table(code, image.address, tensors, addresses)
        table = address_of(self._table), self._table.shape[1]
        self.header = np.array(header(code, image.address, POOL.address, *table, len(tensors)))
        self.header[[Header.handles, Header.data_field]] = 1 + len(tensors), DATA_FIELD
        self.header_address = address_of(self.header)
        self.sizes = Struct(f"{1 + len(code.symbols)}q")
        self.frame = Struct(f"{self.header[Header.frame_words]}q")
        self.values = ctypes.c_int64 * code.value_count
        self.workspace_bytes = self.frame.size + 8 * (code.value_count + self._table.shape[1])
        forms = [
            (span, x.dtype.numpy) for span, x in zip(code.shapes, segment.results, strict=True)
        ]
        self.forms = [*dict.fromkeys(forms)]
        """The results' distinct shapes, as spans of the values, and types."""
        self.form_numbers = [*map(self.forms.index, forms)]

    def error(self, fault: int) -> ExecutionError:
        launch, kind = divmod(fault, FAULT_TAG_STEP)
        return ExecutionError(Fault(kind).describe(self.code.launches[launch].origins))


class Launcher:
    """A loaded segment, and what its entry function has said of one set of sizes."""

    def __init__(self, loaded: LoadedSegment, allocator: Allocator, *sizes: int) -> None:
        self._loaded, self._allocator, self._sizes = loaded, allocator, sizes
        values = loaded.values()
        loaded.entry(loaded.sizes.pack(loaded.threads, *sizes), values)
        status, self._arena_bytes = values[:2]
        if status:
            raise MemoryError("a tensor is too large to address")
        self._forms = [(values[start:stop], dtype) for (start, stop), dtype in loaded.forms]
        makers = [allocator.maker(*form) for form in self._forms]
        self.makers = [makers[number] for number in loaded.form_numbers]
        self._fault = 1 + len(sizes) + Base.fault

    @property
    def forms(self) -> list[tuple[Sequence[int], np.dtype[Any]]]:
        """The shape and the type of each result."""
        return [self._forms[number] for number in self._loaded.form_numbers]

    def run(
        self,
        inputs: Sequence[Array],
        results: list[Array] | None = None,
        native: Callable[..., None] | None = None,
    ) -> list[Array]:
        """Fill `results`, or new ones. `native` stands in for the generated `run`."""
        loaded, allocator = self._loaded, self._allocator
        try:
            workspace = allocator.workspaces.pop()
        except IndexError:
            workspace = Workspace()
        if workspace.size < loaded.workspace_bytes:
            workspace.resize(loaded.workspace_bytes)
        arena = workspace.arena
        if workspace.arena_bytes < self._arena_bytes:
            arena = allocator.arena(workspace, self._arena_bytes)
        if results is None:
            results = [make() for make in self.makers]
        threads = loaded.threads
        if threads > POOL.threads:
            threads = POOL.grow(threads, loaded.code.worker)
        words, frame = workspace.words, workspace.address
        bases = 0, workspace.scratch, ZEROS, 0, id(arena), *map(id, inputs), *map(id, results)
        loaded.frame.pack_into(words, 0, threads, *self._sizes, *bases)
        (native or loaded.run)(loaded.header_address, frame, 1, frame + loaded.frame.size)
        fault = words[self._fault]
        allocator.workspaces.append(workspace)
        if fault:
            raise loaded.error(fault)
        return results
