"""One prompt on its way through the engine."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Set
from dataclasses import dataclass, field

from planish.generation.detokenizer import Detokenizer
from planish.generation.options import Options


@dataclass(frozen=True)
class Completion:
    """What a model added to a prompt. A stop string is left out; an end token is in `tokens`."""

    text: str
    tokens: list[int]
    finish_reason: str
    """Either "stop" for an end token or a stop string, or "length" for a limit."""


@dataclass(eq=False)
class Request:
    tokens: list[int]
    """The prompt, and then what has been generated."""
    options: Options = field(default_factory=Options)
    limit: int = 0
    """The count of tokens at which it ends."""
    end_tokens: Set[int] = frozenset()
    detokenizer: Detokenizer | None = None
    scores: list[float] | None = None
    """If given, nothing is generated, and it gains the log-probability of each later token."""
    on_change: Callable[[], object] = bool
    """Called, from the engine's thread, after each step that it takes part in."""

    pieces: deque[str] = field(default_factory=deque)
    """The text that is final, and that nobody has taken yet."""
    finish_reason: str | None = None
    error: Exception | None = None
    is_cancelled: bool = False

    computed: int = 0
    """How many tokens have their keys and values in the cache."""
    reused: int = 0
    """How many of those were found there."""
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def is_done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def append(self, token: int) -> None:
        if self.scores is not None:
            self.finish_reason = "length"
            return
        self.tokens.append(token)
        is_end = token in self.end_tokens
        reason = "stop" if is_end else "length" if len(self.tokens) >= self.limit else None
        if text := self.detokenizer:
            piece = ("" if is_end else text.add(token)) + (text.finish() if reason else "")
            if piece:
                self.pieces.append(piece)
            reason = "stop" if text.has_stopped else reason
        self.finish_reason = reason

    def completion(self) -> Completion:
        if self.error is not None:
            raise self.error
        assert self.finish_reason is not None
        new, text = self.tokens[self.prompt_length :], self.detokenizer
        if text and text.has_stopped:
            new = new[: text.tokens_before_stop]
        return Completion(text.text if text else "", new, self.finish_reason)
