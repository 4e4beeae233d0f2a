"""Keeps a GPU busy with a paged decoder's steps: few shapes, few copies, and a step ahead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from planish.errors import ExecutionError
from planish.executable.signature import Port
from planish.generation.decoders.paged import FEWEST_PAGES, PagedDecoder, tokens_of
from planish.generation.request import Request
from planish.generation.scheduler import Batch
from planish.ir.dtypes import Array
from planish.jit.program import Program
from planish.runtime.gpu import tensors
from planish.runtime.gpu.device import GpuDevice

_ROW_STEP = 8


class _Ahead(NamedTuple):
    """A step that was started before the scheduler asked for it. Another step overwrites it."""

    rows: list[object]
    logits: Any


def _rows(requests: Sequence[Request], tokens: Sequence[list[int]], later: int) -> list[object]:
    """Return all that decides a step's results. Rows that only pad the batch are left out."""
    pairs = zip(requests, tokens, strict=False)
    return [(x, x.computed + later, [*x.pages], new) for x, new in pairs]


class GpuPagedDecoder(PagedDecoder):
    def __init__(self, program: Program, vocabulary: int, max_length: int | None) -> None:
        super().__init__(program, vocabulary, max_length)
        hardware = cast(GpuDevice, self._device).hardware
        self._ahead: _Ahead | None = None
        self._uploaded: dict[object, tuple[Array, Any]] = {}
        self._timeline = hardware.timeline()
        """Threads with streams of their own may take turns to step."""
        is_card = hardware.place.type == "cuda"
        self._side_stream = torch.cuda.Stream(hardware.place) if is_card else None

    def run(self, batch: Batch, *, every_position: bool) -> Any:
        self._timeline.follow(self._caches.state.values())
        ahead, self._ahead = self._ahead, None
        if ahead and ahead.rows == _rows(batch.requests, tokens_of(batch), 0):
            return ahead.logits
        return super().run(batch, every_position=every_position)

    def fetch(self, drawn: Any, batch: Batch, *, runs_ahead: bool) -> Array:
        """Starting the next step at once hides the host's work between two steps."""
        if not runs_ahead:
            return self._device.download(drawn)
        if side := self._side_stream:  # On the steps' own stream, the copy would hold the next up.
            side.wait_stream(torch.cuda.current_stream(side.device))
        logits = self._step(drawn[:, :1].clamp(min=0), *self._places(batch, 1), 0)
        with torch.cuda.stream(side):
            result = self._device.download(drawn)
        self._ahead = _Ahead(_rows(batch.requests, result[:, :1].tolist(), 1), logits)
        return result

    def release(self, request: Request) -> None:
        self._ahead = None

    def _padded(self, rows: int, width: int) -> tuple[int, int]:
        """A few shapes, and so a few CUDA graphs, serve every step."""
        rows = min(1 << (rows - 1).bit_length(), rows + -rows % _ROW_STEP)
        return rows, max(FEWEST_PAGES, 1 << (width - 1).bit_length())

    def _logits(self, feeds: dict[str, Any]) -> Any:
        if feeds["positions"].shape[1] == 1:
            feeds |= {name: self._on_device(name, feeds[name]) for name in ("pages", "wanted")}
        logits = super()._logits(feeds)
        self._timeline.mark()
        return logits

    def _on_device(self, name: str, array: Array) -> Any:
        """Most steps of decoding have the pages of the step before, which need no new copy."""
        if (held := self._uploaded.get(key := (name, array.shape))) is None:
            with torch.inference_mode(False):  # Or a later step, outside it, could not write.
                held = array, self._device.upload(array)
        elif not np.array_equal(held[0], array):
            tensors.fill(held[1], array)
        self._uploaded[key] = array, held[1]
        return held[1]

    def _zeros(self, port: Port, pages: int) -> Any:
        try:
            like = self._device.upload(np.zeros(1, port.dtype))
            return like.new_zeros((pages, *self._page_shapes[port.name]))
        except torch.OutOfMemoryError:
            raise ExecutionError("out of GPU memory for the KV cache") from None
