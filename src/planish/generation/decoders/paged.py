"""Runs a compiled step whose KV cache is a pool of pages that all requests share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from planish.errors import ExecutionError
from planish.executable.signature import Port
from planish.generation.pages import PADDING_PAGE, PAGE_TOKENS, pages_for
from planish.generation.request import Request
from planish.generation.scheduler import Batch
from planish.ir.dtypes import Array
from planish.jit.program import Program
from planish.jit.resident import Resident
from planish.runtime.cpu import memory

FEWEST_PAGES = 1024 // PAGE_TOKENS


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

    def run(self, batch: Batch, *, every_position: bool) -> Any:
        positions, pages = self._places(batch, 0)
        tokens = np.zeros_like(positions)
        tokens[: len(batch.requests)] = tokens_of(batch)
        return self._step(tokens, positions, pages, 0 if every_position else batch.tokens - 1)

    def fetch(self, drawn: Any, batch: Batch, *, runs_ahead: bool) -> Array:
        return self._device.download(drawn)

    def release(self, request: Request) -> None:
        """Its pages are the scheduler's to reuse."""

    def clear(self, pages: Sequence[int]) -> None:
        for cache in self._caches.state.values():
            cache[[page for page in (PADDING_PAGE, *pages) if page < len(cache)]] = 0

    def _places(self, batch: Batch, later: int) -> tuple[Array, Array]:
        """Return each row's positions and pages, so many tokens later."""
        requests, count = batch
        starts = [request.computed + later for request in requests]
        rows, width = self._padded(len(requests), pages_for(max(starts) + count))
        positions = np.zeros((rows, count), np.int64)
        positions[: len(starts)] = np.add.outer(starts, np.arange(count))
        pages = np.full((rows, width), PADDING_PAGE, np.int32)
        for row, request in enumerate(requests):
            used = request.pages[:width]
            pages[row, : len(used)] = used
        return positions, pages

    def _padded(self, rows: int, width: int) -> tuple[int, int]:
        return rows, width

    def _step(self, tokens: Any, positions: Array, pages: Array, first_wanted: int) -> Any:
        self._reserve(int(pages.max()) + 1)
        wanted = np.arange(first_wanted, positions.shape[1])
        feeds = {"tokens": tokens, "positions": positions, "pages": pages, "wanted": wanted}
        try:
            return self._logits(feeds)
        except MemoryError as error:
            raise ExecutionError(f"out of memory: {error}") from None

    def _logits(self, feeds: dict[str, Any]) -> Any:
        return self._caches.run(feeds)[0]

    def _reserve(self, pages: int) -> None:
        """The pool doubles until it has `most_pages`, so that a short chat takes little memory."""
        if pages <= self._pool:
            return
        pages = min(max(2 * pages, FEWEST_PAGES), self.most_pages + 1)
        # A new one refers to no old cache, so each goes as soon as it has been copied.
        self._caches = Resident(self._program, self._caches.state)
        for port in self._ports:
            grown, old = self._zeros(port, pages), self._caches.state.get(port.name)
            if old is not None:
                grown[: len(old)] = old
            self._caches.state[port.name] = grown
        self._pool = pages

    def _zeros(self, port: Port, pages: int) -> Any:
        assert port.dtype is not None
        return memory.end_to_end([((pages, *self._page_shapes[port.name]), port.dtype)])[0]


def tokens_of(batch: Batch) -> list[list[int]]:
    return [x.tokens[x.computed : x.computed + batch.tokens] for x in batch.requests]
