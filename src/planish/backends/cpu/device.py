"""The CPU as a device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from planish.backends import splitting
from planish.backends.cpu import memory, objects, operands, pool, schedules, storage
from planish.backends.cpu.frame import Generated
from planish.backends.cpu.segment import CpuCode, Step
from planish.backends.cpu.target import Target, host_target, usable_cores
from planish.backends.kernel import Kernel, Launch, launches
from planish.errors import InputError
from planish.ir.dtypes import Array
from planish.ir.graph import Graph, Segment

_ENOUGH_REDUCTIONS = 8


class CpuDevice:
    name = "cpu"

    def __init__(self, threads: int | None = None, target: Target | None = None) -> None:
        self.threads = threads or usable_cores()
        self.target = target or host_target()
        self.before_fusion: Sequence[Callable[[Graph], Graph]] = ()
        self.after_fusion: Sequence[Callable[[Graph], Graph]] = (
            storage.widen_activations,
            self.pack_operands,
            self.split_reductions,
            storage.lay_along_vectors,
        )

    def pack_operands(self, graph: Graph) -> Graph:
        return operands.pack_operands(graph, self.target)

    def split_reductions(self, graph: Graph) -> Graph:
        return splitting.split_reductions(graph, _ENOUGH_REDUCTIONS)

    def compile(self, segments: Sequence[Segment]) -> list[CpuCode]:
        runner, worker = pool.runner_source(self.target), pool.worker_source(self.target)
        generated: dict[Kernel, Generated] = {}
        planned: dict[Segment, list[Launch]] = {segment: [] for segment in segments}

        def sources() -> Iterator[str]:
            yield from (runner, worker)
            for segment in segments:
                for launch in (each for node in segment.nodes for each in launches(node)):
                    planned[segment].append(launch)
                    if launch.kernel not in generated:
                        new = generated[launch.kernel] = schedules.generate(
                            launch.kernel, self.target
                        )
                        yield from filter(None, (new.helper, new.source))

        address = objects.load(sources(), self.target)

        def step(launch: Launch) -> Step:
            made = generated[launch.kernel]
            return Step(launch, made, address[made.source], address.get(made.helper or "", 0))

        return [
            CpuCode(segment, [*map(step, each)], self.threads, address[runner], address[worker])
            for segment, each in planned.items()
        ]

    def upload(self, array: Array) -> Array:
        copy = memory.empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def download(self, tensor: Array) -> Array:
        return tensor

    def copy(self, tensor: Array) -> Array:
        return tensor.copy()

    def adopt(self, foreign: Any) -> tuple[Array, np.dtype[Any]]:
        try:
            array = np.asarray(np.from_dlpack(foreign), order="C")
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"a tensor cannot be read on the CPU: {error}") from None
        return array, array.dtype
