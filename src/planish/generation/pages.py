"""Hands out the pages of the KV cache, and remembers which hold a known prefix."""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

PAGE_TOKENS = 32
PADDING_PAGE = 0
"""No request gets it: it takes the rows and the columns that only pad a batch."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def prefix_keys(tokens: Sequence[int], known: Sequence[bytes] = ()) -> Iterator[bytes]:
    """Yield a digest of the tokens up to the end of each full page, after the `known` pages."""
    key = known[-1] if known else b""
    for start in range(len(known) * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
        key = hashlib.sha256(
            key + array("q", tokens[start : start + PAGE_TOKENS]).tobytes()
        ).digest()
        yield key


class PageAllocator:
    """A page is free, in use, or cached: unused but kept for its prefix until memory is short."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._never_used = 1 + PADDING_PAGE
        """The lowest such page. The cache's memory need only reach that far."""
        self._free: list[int] = []
        self._cached: dict[int, None] = {}
        """From the least recently used."""
        self._users: Counter[int] = Counter()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.count - len(self._users)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._never_used <= self.count:
            page, self._never_used = self._never_used, self._never_used + 1
        else:
            del self._cached[page := next(iter(self._cached))]
            del self._page_of[self._key_of.pop(page)]
        self._users[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        """Take the page that ends this prefix, if there is one."""
        if (page := self._page_of.get(key)) is not None:
            self._cached.pop(page, None)
            self._users[page] += 1
        return page

    def remember(self, page: int, key: bytes) -> None:
        """Offer a page that has been filled to later requests."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def forget(self, pages: Iterable[int]) -> list[int]:
        """Withdraw and return the pages that one request alone uses."""
        own = [page for page in pages if self._users[page] == 1]
        for page in own:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]
        return own

    def release(self, pages: Sequence[int]) -> None:
        """The last go first, so that a prefix is evicted from its end."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._key_of:
                    self._cached[page] = None
                else:
                    self._free.append(page)
