"""Takes steps: asks the scheduler for a batch, runs the decoder on it, and samples."""

from __future__ import annotations

import threading
from functools import partial

from planish.errors import ExecutionError
from planish.generation.decoders.decoder import Decoder
from planish.generation.pages import PageAllocator
from planish.generation.request import Request
from planish.generation.sampling import Sampler
from planish.generation.scheduler import Batch, Scheduler
from planish.runtime.device import Device


class Engine:
    """Any thread may submit a request or take a step, which serves every request."""

    def __init__(self, decoder: Decoder, device: Device, pages: int) -> None:
        self._decoder, self._sampler, self._lock = decoder, Sampler(device), threading.Lock()
        self._is_in_background, self._background_lock = False, threading.Lock()
        decoder.most_pages = pages
        self.scheduler = Scheduler(
            PageAllocator(pages),
            shares_prefixes=decoder.shares_prefixes,
            on_release=decoder.release,
        )

    def submit(self, request: Request) -> None:
        if not request.is_done:
            self.scheduler.waiting.append(request)

    def step(self) -> bool:
        """Return False if there was nothing to do. A failure becomes its requests' `error`."""
        with self._lock:
            if (batch := self.scheduler.next_batch()) is None:
                return False
            try:
                self._run(batch)
            except Exception as error:
                for request in batch.requests:
                    request.error = error
            for request in batch.requests:
                request.on_change()
            return True

    def run_in_background(self) -> None:
        """Have a thread take steps until no request is left."""
        with self._background_lock:
            if not self._is_in_background:
                self._is_in_background = True
                threading.Thread(target=self._step_until_idle, daemon=True).start()

    def _step_until_idle(self) -> None:
        while True:
            if not self.step():
                with self._background_lock:
                    if not self.scheduler.waiting:
                        self._is_in_background = False
                        return

    def _run(self, batch: Batch) -> None:
        first = batch.requests[0]
        logits = self._decoder.run(batch, every_position=first.scores is not None)
        start, end = first.computed, first.computed + batch.tokens
        if first.scores is not None:
            following = first.tokens[start + 1 : end + 1]
            padded = following + [0] * (batch.tokens - len(following))
            first.scores += self._sampler.score(logits, padded)[: len(following)]
            tokens = [0 if all(score == score for score in first.scores[start:]) else -1]
        else:
            runs_ahead = self.scheduler.reserve_ahead(batch)
            fetch = partial(self._decoder.fetch, batch=batch, runs_ahead=runs_ahead)
            tokens = self._sampler.sample(logits, batch.requests, fetch)
        self.scheduler.advance(batch)
        for request, token in zip(batch.requests, tokens, strict=True):
            if token < 0:
                self._decoder.clear(self.scheduler.pages.forget(request.pages))
                request.error = ExecutionError("the model's logits are NaN or infinite")
            elif request.computed == len(request.tokens):
                request.append(token)
