"""Runs a compiled step whose KV cache is a pool of pages that all requests share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from planish.errors import ExecutionError
from planish.executable.signature import Port
from planish.generation.pages import PADDING_PAGE, PAGE_TOKENS, pages_for
from planish.generation.request import Request
from planish.generation.scheduler import Batch
from planish.jit.program import Program

_FEWEST_GPU_PAGES = 1024 // PAGE_TOKENS
_GPU_ROW_STEP = 8


class PagedDecoder:
    """The program takes `tokens`, `positions`, `pages`, `wanted` and the caches, as `Step` does."""

    shares_prefixes = True

    def __init__(self, program: Program, vocabulary: int, max_length: int | None) -> None:
        self._program, self.vocabulary, self.max_length = program, vocabulary, max_length
        self._device, self._ports = program._device, program.inputs[4:]
        self._page_shapes: dict[str, Any] = {x.name: (x.shape or ())[1:] for x in self._ports}
        self._caches: dict[str, Any] = {}
        self.token_bytes = sum(self._zeros(port, 1).nbytes for port in self._ports) // PAGE_TOKENS
        self.most_pages = 0

    def run(self, batch: Batch, *, every_position: bool) -> Any:
        requests, count = batch
        rows = len(requests)
        width = pages_for(max(request.computed for request in requests) + count)
        if self._device.name != "cpu":  # A few shapes, and so a few CUDA graphs, serve every step.
            rows = min(1 << (rows - 1).bit_length(), rows + -rows % _GPU_ROW_STEP)
            width = max(_FEWEST_GPU_PAGES, 1 << (width - 1).bit_length())
        tokens, positions = np.zeros((2, rows, count), np.int64)
        pages = np.full((rows, width), PADDING_PAGE, np.int32)
        for row, request in enumerate(requests):
            start, used = request.computed, request.pages[:width]
            tokens[row] = request.tokens[start : start + count]
            positions[row] = np.arange(start, start + count)
            pages[row, : len(used)] = used
        self._reserve(int(pages.max()) + 1)
        wanted = np.arange(0 if every_position else count - 1, count)
        feeds = {"tokens": tokens, "positions": positions, "pages": pages, "wanted": wanted}
        logits, *caches = self._program.run(feeds | self._caches, donate=self._caches).values()
        self._caches = dict(zip(self._caches, caches, strict=True))
        return logits

    def release(self, request: Request) -> None:
        """Its pages are the scheduler's to reuse."""

    def clear(self, pages: Sequence[int]) -> None:
        for cache in self._caches.values():
            cache[[page for page in (PADDING_PAGE, *pages) if page < len(cache)]] = 0

    def _reserve(self, pages: int) -> None:
        """The pool doubles until it has `most_pages`, so that a short chat takes little memory."""
        if pages <= min(map(len, self._caches.values()), default=0):
            return
        pages = min(max(2 * pages, _FEWEST_GPU_PAGES), self.most_pages + 1)
        for port in self._ports:
            grown, old = self._zeros(port, pages), self._caches.get(port.name)
            if old is not None:
                grown[: len(old)] = old
            self._caches[port.name] = grown

    def _zeros(self, port: Port, pages: int) -> Any:
        shape = (pages, *self._page_shapes[port.name])
        if self._device.name == "cpu":
            return np.zeros(shape, port.dtype)
        try:
            return self._device.upload(np.zeros(1, port.dtype)).new_zeros(shape)
        except torch.OutOfMemoryError:
            raise ExecutionError("out of GPU memory for the KV cache") from None
