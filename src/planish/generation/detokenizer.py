"""Turns tokens into text as they come, and watches for stop strings."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence

_CONTEXT_TOKENS = 6
_MOST_UNFINISHED = 16
"""So many tokens that end in no whole character are not waiting for the rest of one."""
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """A token may be part of a character, and its spaces may depend on the tokens before it.

    So each is decoded after some earlier ones. Text that may yet become a stop string is held back.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._decode, self._stops = decode, stops
        self._context, self._pending = [*prompt[-_CONTEXT_TOKENS:]], list[int]()
        self._pieces: list[str] = []
        self._held, self._length = "", 0
        self._starts: list[int] = []
        """Where each token begins in the text."""
        self.has_stopped = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def tokens_before_stop(self) -> int:
        return bisect_left(self._starts, len(self.text))

    def add(self, token: int) -> str:
        """Return the text that has become final."""
        self._pending.append(token)
        self._starts.append(self._length)
        new = self._pending_text()
        if new.endswith(_UNFINISHED) and len(self._pending) < _MOST_UNFINISHED:
            return ""
        if new:
            self._context = self._pending
        self._pending = []
        return self._release(new, is_last=False)

    def finish(self) -> str:
        return "" if self.has_stopped else self._release(self._pending_text(), is_last=True)

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        # The context may end in the middle of a character, if the prompt was given as tokens.
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)

    def _release(self, new: str, *, is_last: bool) -> str:
        text = self._held + new
        self._length += len(new)
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.has_stopped, end = bool(found), min(found, default=len(text))
        if not (found or is_last):
            begun = (n for n in range(end) if any(x.startswith(text[n:]) for x in self._stops))
            end = next(begun, end)
        self._held = text[end:]
        self._pieces.append(text[:end])
        return text[:end]
