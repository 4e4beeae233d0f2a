"""Makes the native call that runs a segment. For a tiny model, this is most of a run."""

from __future__ import annotations

from array import array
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
from planish.runtime.cpu.memory import (
    DATA_FIELD,
    LEAST_ALIGNED,
    ZEROS,
    Allocator,
    Workspace,
    address_of,
)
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
        self.fault_word = 1 + len(code.symbols) + Base.fault
        self.frame = Struct(f"{self.header[Header.frame_words]}q")
        self.values = array("q", bytes(8 * code.value_count))
        self.workspace_bytes = self.frame.size + 8 * (code.value_count + self._table.shape[1])
        self.dtypes = [x.dtype.numpy for x in segment.results]
        self.spans = [slice(*span) for span in code.shapes]
        self.head = Struct(f"{max((stop for _, stop in code.shapes), default=3)}q")
        """The values up to the last result's shape."""

    def error(self, fault: int) -> ExecutionError:
        launch, kind = divmod(fault, FAULT_TAG_STEP)
        return ExecutionError(Fault(kind).describe(self.code.launches[launch].origins))


class Launcher:
    """A loaded segment, and what its entry function has said of one set of sizes."""

    def __init__(self, loaded: LoadedSegment, allocator: Allocator, *sizes: int) -> None:
        self._loaded, self._allocator, self._sizes = loaded, allocator, sizes
        values = loaded.values[:]
        loaded.entry(loaded.sizes.pack(loaded.threads, *sizes), values.buffer_info()[0])
        head = loaded.head.unpack_from(values)
        status, self._arena_bytes, largest_result = head[:3]
        if status:
            raise MemoryError("a tensor is too large to address")
        self.shapes: list[tuple[int, ...]] = [*map(head.__getitem__, loaded.spans)]
        self._empty: Any = np.empty if largest_result < LEAST_ALIGNED else allocator.empty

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
            results = [*map(self._empty, self.shapes, loaded.dtypes)]
        threads = loaded.threads
        if threads > POOL.threads:
            threads = POOL.grow(threads, loaded.code.worker)
        words, frame = workspace.words, workspace.address
        fields: list[Any]
        fields = [words, 0, threads, *self._sizes, 0, workspace.scratch, ZEROS, 0, id(arena)]
        for tensor in (*inputs, *results):  # Quicker than `map`, for so few.
            fields.append(id(tensor))
        loaded.frame.pack_into(*fields)
        (native or loaded.run)(loaded.header_address, frame, 1, frame + loaded.frame.size)
        fault = words[loaded.fault_word]
        allocator.workspaces.append(workspace)
        if fault:
            raise loaded.error(fault)
        return results
