"""Runs a compiled step whose KV cache is a pool of pages that all requests share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from planish.errors import ExecutionError
from planish.executable.signature import Port
from planish.generation.pages import PADDING_PAGE, PAGE_TOKENS, pages_for
from planish.generation.request import Request
from planish.generation.scheduler import Batch
from planish.ir.dtypes import Array
from planish.jit.program import Program
from planish.jit.resident import Resident
from planish.runtime.cpu import memory

_FEWEST_GPU_PAGES = 1024 // PAGE_TOKENS
_GPU_ROW_STEP = 8


class _Ahead(NamedTuple):
    """A step that was started before the scheduler asked for it. Another step overwrites it."""

    rows: list[object]
    logits: Any


def _rows(requests: Sequence[Request], tokens: Sequence[list[int]], later: int) -> list[object]:
    """Return all that decides a step's results. Rows that only pad the batch are left out."""
    pairs = zip(requests, tokens, strict=False)
    return [(x, x.computed + later, [*x.pages], new) for x, new in pairs]


class PagedDecoder:
    """The program takes `tokens`, `positions`, `pages`, `wanted` and the caches, as `Step` does."""

    shares_prefixes = True

    def __init__(self, program: Program, vocabulary: int, max_length: int | None) -> None:
        self._program, self.vocabulary, self.max_length = program, vocabulary, max_length
        self._device, self._ports = program._device, program.inputs[4:]
        self._page_shapes: dict[str, Any] = {x.name: (x.shape or ())[1:] for x in self._ports}
        self._caches = Resident(program, {})
        self.token_bytes = sum(self._zeros(port, 1).nbytes for port in self._ports) // PAGE_TOKENS
        self.most_pages = self._pool = 0
        self._ahead: _Ahead | None = None

    def run(self, batch: Batch, *, every_position: bool) -> Any:
        requests, count = batch
        tokens = [x.tokens[x.computed : x.computed + count] for x in requests]
        ahead, self._ahead = self._ahead, None
        if ahead and ahead.rows == _rows(requests, tokens, 0):
            return ahead.logits
        positions, pages = self._places(batch, 0)
        padded = np.zeros_like(positions)
        padded[: len(requests)] = tokens
        return self._step(padded, positions, pages, 0 if every_position else count - 1)

    def fetch(self, drawn: Any, batch: Batch, *, runs_ahead: bool) -> Array:
        """A GPU starts the next step at once, which hides the host's work between two steps."""
        if not runs_ahead or self._device.name == "cpu":
            return self._device.download(drawn)
        on_host = drawn.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(drawn.device).record_event() if drawn.is_cuda else None
        logits = self._step(drawn[:, :1].clamp(min=0), *self._places(batch, 1), 0)
        if copied is not None:
            copied.synchronize()
        result: Array = on_host.numpy()
        self._ahead = _Ahead(_rows(batch.requests, result[:, :1].tolist(), 1), logits)
        return result

    def _places(self, batch: Batch, later: int) -> tuple[Array, Array]:
        """Return each row's positions and pages, so many tokens later."""
        requests, count = batch
        starts, rows = [request.computed + later for request in requests], len(requests)
        width = pages_for(max(starts) + count)
        if self._device.name != "cpu":  # A few shapes, and so a few CUDA graphs, serve every step.
            rows = min(1 << (rows - 1).bit_length(), rows + -rows % _GPU_ROW_STEP)
            width = max(_FEWEST_GPU_PAGES, 1 << (width - 1).bit_length())
        positions = np.zeros((rows, count), np.int64)
        positions[: len(starts)] = np.add.outer(starts, np.arange(count))
        pages = np.full((rows, width), PADDING_PAGE, np.int32)
        for row, request in enumerate(requests):
            used = request.pages[:width]
            pages[row, : len(used)] = used
        return positions, pages

    def _step(self, tokens: Any, positions: Array, pages: Array, first_wanted: int) -> Any:
        self._reserve(int(pages.max()) + 1)
        wanted = np.arange(first_wanted, positions.shape[1])
        feeds = {"tokens": tokens, "positions": positions, "pages": pages, "wanted": wanted}
        try:
            return self._caches.run(feeds)[0]
        except MemoryError as error:
            raise ExecutionError(f"out of memory: {error}") from None

    def release(self, request: Request) -> None:
        """Its pages are the scheduler's to reuse."""
        self._ahead = None

    def clear(self, pages: Sequence[int]) -> None:
        for cache in self._caches.state.values():
            cache[[page for page in (PADDING_PAGE, *pages) if page < len(cache)]] = 0

    def _reserve(self, pages: int) -> None:
        """The pool doubles until it has `most_pages`, so that a short chat takes little memory."""
        if pages <= self._pool:
            return
        pages = min(max(2 * pages, _FEWEST_GPU_PAGES), self.most_pages + 1)
        # A new one refers to no old cache, so each goes as soon as it has been copied.
        self._caches = Resident(self._program, self._caches.state)
        for port in self._ports:
            grown, old = self._zeros(port, pages), self._caches.state.get(port.name)
            if old is not None:
                grown[: len(old)] = old
            self._caches.state[port.name] = grown
        self._pool = pages

    def _zeros(self, port: Port, pages: int) -> Any:
        shape = (pages, *self._page_shapes[port.name])
        if self._device.name == "cpu":
            assert port.dtype is not None
            return memory.end_to_end([(shape, port.dtype)])[0]
        try:
            return self._device.upload(np.zeros(1, port.dtype)).new_zeros(shape)
        except torch.OutOfMemoryError:
            raise ExecutionError("out of GPU memory for the KV cache") from None
