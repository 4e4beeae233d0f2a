"""Decides which requests each step runs (continuous batching). It touches no tensor."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from planish.generation.pages import PAGE_TOKENS, PageAllocator, pages_for, prefix_keys
from planish.generation.request import Request

MOST_RUNNING = 64
CHUNK_TOKENS = 512
_SCORED_TOKENS = 128
"""Fewer, for each has a whole row of logits."""
_PREFILL_BETWEEN_DECODES = 2048
"""After so many tokens of prompts, those who are waiting for their next token get it."""


class Batch(NamedTuple):
    """Either one request's next chunk (prefill), or one token of each of several (decode)."""

    requests: Sequence[Request]
    tokens: int
    """How many each runs, from the first that it has not `computed`."""


class Scheduler:
    def __init__(
        self, pages: PageAllocator, *, shares_prefixes: bool, on_release: Callable[[Request], None]
    ) -> None:
        self.waiting: deque[Request] = deque()
        """Any thread may append to it."""
        self.running: list[Request] = []
        """From the oldest."""
        self.pages, self._shares_prefixes, self._on_release = pages, shares_prefixes, on_release
        self._prefilled = 0

    def next_batch(self) -> Batch | None:
        for request in [*self.running]:
            if request.is_cancelled or request.is_done:
                self._release(request)
        for request in self.waiting.copy():
            if request.is_cancelled:
                self.waiting.remove(request)
        is_decode_due = self._prefilled >= _PREFILL_BETWEEN_DECODES
        if (is_decode_due or not (self._prefilling() or self._admit())) and (
            due := self._decoding()
        ):
            self._prefilled = 0
            return Batch(due, 1)
        if (chosen := self._prefilling() or self._admit()) is None:
            return None
        most = CHUNK_TOKENS if chosen.scores is None else _SCORED_TOKENS
        count = min(most, len(chosen.tokens) - chosen.computed)
        self._prefilled += count
        return Batch([chosen], count)

    def reserve_ahead(self, batch: Batch) -> bool:
        """If the same requests are likely to decode next, give them the pages for that too."""
        requests = batch.requests
        is_steady = not self.waiting and batch.tokens == 1 and len(requests) == len(self.running)
        if not (
            is_steady and all(_is_decoding(x) and len(x.tokens) + 1 < x.limit for x in requests)
        ):
            return False
        short = [x for x in requests if len(x.pages) < pages_for(len(x.tokens) + 1)]
        if len(short) > self.pages.available:
            return False
        for request in short:
            request.pages.append(self.pages.allocate())
        return True

    def advance(self, batch: Batch) -> None:
        """Note that a batch has run."""
        for request in batch.requests:
            request.computed += batch.tokens
            if self._shares_prefixes and request.computed // PAGE_TOKENS > len(request.page_keys):
                for key in prefix_keys(request.tokens[: request.computed], [*request.page_keys]):
                    self.pages.remember(request.pages[len(request.page_keys)], key)
                    request.page_keys.append(key)

    def _prefilling(self) -> Request | None:
        return next((request for request in self.running if not _is_decoding(request)), None)

    def _admit(self) -> Request | None:
        """Start requests in turn, until one has a prompt to run: later ones may share its pages."""
        while self.waiting and len(self.running) < MOST_RUNNING:
            request = self.waiting[0]
            # The last token always runs, for its logits.
            sharable = request.tokens[:-1] if request.scores is None else []
            for key in prefix_keys(sharable):
                if (page := self.pages.share(key)) is None:
                    break
                request.pages.append(page)
                request.page_keys.append(key)
            shared, needed = len(request.pages), pages_for(len(request.tokens))
            # A page to spare for each that is running, or they would at once preempt this one.
            if needed - shared + len(self.running) > self.pages.available:
                self._free(request)
                return None
            request.pages += [self.pages.allocate() for _ in range(needed - shared)]
            request.computed = shared * PAGE_TOKENS
            request.reused = request.reused or min(request.computed, request.prompt_length)
            self.running.append(self.waiting.popleft())
            if not _is_decoding(request):
                return request
        return None

    def _decoding(self) -> list[Request]:
        """If memory is short, the youngest wait, and their tokens are computed again later."""
        for request in [*self.running]:
            while request.pages and len(request.pages) < pages_for(len(request.tokens)):
                if self.pages.available:
                    request.pages.append(self.pages.allocate())
                else:
                    self.waiting.appendleft(youngest := self.running[-1])
                    self._release(youngest)
        return [*filter(_is_decoding, self.running)]

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        self._free(request)
        self._on_release(request)

    def _free(self, request: Request) -> None:
        self.pages.release(request.pages)
        request.pages, request.page_keys, request.computed = [], [], 0
        if request.scores is not None and not request.is_done:
            request.scores.clear()


def _is_decoding(request: Request) -> bool:
    return request.scores is None and len(request.tokens) - request.computed == 1
