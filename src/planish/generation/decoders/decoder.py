"""What the engine needs of a language model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from planish.generation.request import Request
from planish.generation.scheduler import Batch
from planish.ir.dtypes import Array


class Decoder(Protocol):
    vocabulary: int
    max_length: int | None
    """The most positions that the model can take, if it says."""
    token_bytes: int
    """Of one token's keys and values."""
    most_pages: int
    """How many pages the requests may use. The engine sets it."""
    shares_prefixes: bool
    """Whether keys and values lie in the requests' pages. If not, pages only count memory."""

    def run(self, batch: Batch, *, every_position: bool) -> Any:
        """Return logits on the device: [rows, positions, vocabulary], for the last position or all.

        There may be more rows than requests.
        """

    def fetch(self, drawn: Any, batch: Batch, *, runs_ahead: bool) -> Array:
        """Download what a sampler drew for a batch: [rows, any], with the tokens first.

        With `runs_ahead`, the step that follows from those tokens may be started meanwhile.
        """

    def release(self, request: Request) -> None:
        """Drop what is kept for a request that has left the batch."""

    def clear(self, pages: Sequence[int]) -> None:
        """Wipe pages that may hold NaN, which a later request's mask would not hide."""
