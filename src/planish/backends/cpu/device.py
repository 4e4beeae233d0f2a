"""The CPU as a device. The compiler is imported only when there is something to compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.executable.cpu.code import Plan
from planish.executable.cpu.target import Target, host_target
from planish.ir.dtypes import Array
from planish.ir.graph import Graph, Segment
from planish.numerics.precision import Precision
from planish.runtime.cpu import memory
from planish.runtime.cpu.segment import CpuCode
from planish.runtime.device import Code
from planish.system.cores import usable_cores


class CpuDevice:
    multiplies_narrow = False
    name = "cpu"

    def __init__(self, threads: int | None = None, target: Target | None = None) -> None:
        self.threads = threads or usable_cores()
        self.target = target or host_target()
        self._reserves = memory.Reserves()

    def pipeline(self, precision: Precision | None = None) -> Sequence[Callable[[Graph], Graph]]:
        from planish.backends.cpu.codegen import objects
        from planish.backends.cpu.pipeline import pipeline

        objects.warm_up()
        return pipeline(self.target, precision)

    def compile(self, segments: Sequence[Segment]) -> list[CpuCode]:
        from planish.backends.cpu import lowering

        groups: dict[Target, list[Segment]] = {}
        for segment in segments:
            # Weights are prepared here, whichever machine they are for.
            is_borrowed = segment.prepares and not self.target.runs_here
            target = self.target.on_host() if is_borrowed else self.target
            groups.setdefault(target, []).append(segment)
        code = {
            segment: CpuCode(segment, plan, self.threads, self._reserves, sources)
            for target, group in groups.items()
            for segment, (plan, sources) in zip(group, lowering.plans(group, target), strict=True)
        }
        return [code[segment] for segment in segments]

    def export(self, code: Code) -> Plan:
        assert isinstance(code, CpuCode)
        return code.plan

    def restore(self, segment: Segment, plan: Plan) -> Code | None:
        runs_here = plan.target.runs_here
        return CpuCode(segment, plan, self.threads, self._reserves) if runs_here else None

    def restore_weight(self, array: Array) -> Array:
        return array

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
            # DLPack drops the flag by which PyTorch negates a tensor lazily.
            plain = foreign.resolve_neg() if hasattr(foreign, "resolve_neg") else foreign
            array = np.asarray(np.from_dlpack(plain), order="C")
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"a tensor cannot be read on the CPU: {error}") from None
        return array, array.dtype
