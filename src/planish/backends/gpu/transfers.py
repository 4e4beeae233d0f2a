"""The two kernels with which a CUDA graph copies inputs and results at any address."""

from __future__ import annotations

from planish.executable.gpu.candidates import TritonSource
from planish.executable.gpu.code import Transfers
from planish.executable.gpu.target import Target
from planish.ir.dtypes import DType

_RECEIVE = """def kernel(slots, table, counter, slot_count, slot_words):
    {wait}
    number = tl.load(counter)
    for start in range(0, slot_words, 128):
        at = start + tl.arange(0, 128)
        words = tl.load(slots + number * slot_words + at, mask=at < slot_words, volatile=True)
        tl.store(table + at, words, mask=at < slot_words)
    tl.debug_barrier()
    tl.store(counter, (number + 1) % slot_count)
"""

_COPY = """def kernel(table, first, programs_each):
    {wait}
    job = table + 3 * (first + tl.program_id(0) // programs_each)
    part = (tl.program_id(0) % programs_each).to(tl.int64)
    source = tl.multiple_of(tl.load(job).to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of(tl.load(job + 1).to(tl.pointer_type(tl.int32)), 16)
    size = tl.load(job + 2)
    words = size // 16 * 4
    for start in range(part * {step}, words, programs_each * {step}):
        at = start + tl.arange(0, {step})
        tl.store(target + at, tl.load(source + at, mask=at < words), mask=at < words)
    rest = words * 4 + part * 16 + tl.arange(0, 16)
    last = tl.load(source.to(tl.pointer_type(tl.uint8)) + rest, mask=rest < size)
    tl.store(target.to(tl.pointer_type(tl.uint8)) + rest, last, mask=rest < size)
"""


def transfers_for(target: Target) -> Transfers:
    wait = "cuda.gdc_wait(); cuda.gdc_launch_dependents()" * target.overlaps_launches
    sizes = DType.int32, DType.int32

    def source(text: str, pointers: int) -> TritonSource:
        text = text.format(wait=wait, step=Transfers.STEP_BYTES // 4)
        return TritonSource(text, (DType.int64,) * pointers, sizes, (), warps=4, stages=1)

    return Transfers(receive=source(_RECEIVE, 3), copy=source(_COPY, 1))
