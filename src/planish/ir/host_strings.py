"""The functions of a `HostCall` that work on strings."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import repeat
from typing import Any

import numpy as np

from planish.extras import needing
from planish.ir.dtypes import Array, DType

_PLACES: dict[int, dict[str, int]] = {}
"""For each live table that has been searched, by its id, where it has each string."""
_RUN_OF_CHARACTERS = r"\[(?:[A-Za-z0-9]-[A-Za-z0-9]|[A-Za-z0-9_])+]\+"
"""For such a pattern, blanking the other characters and splitting is far quicker than RE2."""
_ONE_CHARACTER = r"""[ \t\n!"#%&',/:;<=>@_`~-]|\\[!-/:-@^_`{-~]|\[[!-/:-@]]"""
"""A separator such as ",", "\\?" or "[.]" needs no regular expression."""
_CASES: dict[str, Callable[[str], str]] = {"lower": str.lower, "upper": str.upper, "none": str}
_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _each(function: Callable[[Any], Any], x: Array, dtype: Any = object) -> Array:
    return np.array([*map(function, x.flat)], dtype).reshape(x.shape)


def encode(*tensors: Array) -> tuple[Array, ...]:
    """Return the sorted table of all the strings and "", and each tensor as indices into it."""
    table = np.array(sorted({""}.union(*(x.flat for x in tensors))), object)
    return table, *(find(table, x) for x in tensors)


def decode(table: Array, indices: Array) -> Array:
    return np.asarray(table.ravel()[indices], object)


def find(table: Array, x: Array) -> Array:
    """Return where a table has each string, or the table's size if it lacks it."""
    if (places := _PLACES.get(id(table))) is None:
        places = _PLACES[id(table)] = {string: at for at, string in enumerate(table.tolist())}
        weakref.finalize(table, _PLACES.pop, id(table), None)
    found = map(places.get, x.ravel().tolist(), repeat(len(table)))
    return np.fromiter(found, np.int64, x.size).reshape(x.shape)


def reshape_strings(x: Array, *shape: int) -> Array:
    return x.reshape(shape)


def flatten_strings(*tensors: Array) -> Array:
    return np.concatenate(tensors, axis=None)


def concatenate_strings(a: Array, b: Array) -> Array:
    return np.asarray(a + b, object)


def equal_strings(a: Array, b: Array) -> Array:
    return np.asarray(a == b)


def split_strings(x: Array, *, delimiter: str, most_splits: int) -> tuple[Array, Array]:
    rows = map(str.split, x.ravel().tolist(), repeat(delimiter or None), repeat(most_splits))
    table, counts = _padded(rows, x.shape, "")
    return table, np.array(counts, np.int64).reshape(x.shape)


def _padded(
    rows: Iterable[list[str]], shape: tuple[int, ...], padding: str
) -> tuple[Array, list[int]]:
    """Return the rows, filled up to the longest, and their lengths.

    Each is dropped at once, for many live lists would keep the garbage collector busy.
    """
    flat, counts = [], []
    for row in rows:
        flat += row
        counts.append(len(row))
    table, width = np.fromiter(flat, object, len(flat)), max(counts, default=0)
    if len(flat) < len(counts) * width:
        strings, table = table, np.empty((len(counts), width), object)
        table.fill(padding)
        table[np.array(counts)[:, None] > np.arange(width)] = strings
    return table.reshape(*shape, width), counts


def normalize_strings(x: Array, stopwords: Array, *, case: str, case_sensitive: int) -> Array:
    words = x.ravel().tolist()
    if stopwords.size:
        fold = str if case_sensitive else str.lower
        dropped = {*map(fold, stopwords.tolist())}
        words = [word for word in words if fold(word) not in dropped]
    kept = [*map(_CASES[case], words)] or [""]
    return np.fromiter(kept, object, len(kept)).reshape(*x.shape[:-1], len(kept))


@lru_cache(maxsize=64)
def compile_pattern(pattern: str, *, longest: bool = False) -> Any:
    with needing("host", "a regular expression"):
        import re2
    options = re2.Options()
    options.log_errors, options.longest_match = False, longest
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"the pattern {pattern!r} is not valid: {error}") from None


def match_strings(x: Array, *, pattern: str) -> Array:
    compiled = compile_pattern(pattern)
    return _each(lambda string: compiled.fullmatch(_utf8(string)) is not None, x, bool)


def format_numbers(x: Array) -> Array:
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    if x.dtype.kind != "f":
        numbers = (x.astype(np.uint8) if x.dtype == bool else x).ravel().tolist()
        return np.fromiter(map(repr, numbers), object, x.size).reshape(x.shape)
    return _each(lambda number: special.get(text := str(number), text.removesuffix(".0")), x)


def parse_numbers(x: Array, *, dtype: str) -> Array:
    def whole(string: str) -> int:
        return int(string) if string.strip().lstrip("+-").isdecimal() else int(float(string))

    return _each(float if DType[dtype].is_float else whole, x, DType[dtype].numpy)


def hash_strings(x: Array, *, seed: int) -> Array:
    with needing("host", "hashing strings"):
        import mmh3
    data = map(str.encode, x.ravel().tolist(), repeat("utf-8"), repeat("surrogateescape"))
    hashes = map(mmh3.hash, data, repeat(seed), repeat(False))
    return np.fromiter(hashes, np.uint32, x.size).reshape(x.shape)


def _utf8(string: str) -> bytes:
    return string.encode("utf-8", "surrogateescape")


def tokenize(
    x: Array, *, pattern: str, separators: str, shortest: int, padding: str, mark: int
) -> Array:
    """Tokens match `pattern`, or else lie between `separators`, which is a list in JSON."""
    rows = token_finder(pattern, separators, shortest)(x.ravel().tolist())
    if mark and any(rows := [*rows]):
        rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
    return _padded(rows, x.shape, padding)[0]


@lru_cache(maxsize=64)
def token_finder(
    pattern: str, separators: str, shortest: int
) -> Callable[[list[str]], Iterable[list[str]]]:
    if re.fullmatch(_RUN_OF_CHARACTERS, pattern):
        try:
            blanks = re.sub(f"[^{pattern[1:-1]}".encode(), b" ", bytes(range(256)))
        except re.error as error:
            raise ValueError(f"the pattern {pattern!r} is not valid: {error}") from None

        return partial(_runs, b"\0" + blanks[1:], shortest)
    if pattern == "(?s)." and shortest == 1:
        return partial(map, list)
    if pattern:
        matcher = compile_pattern(pattern, longest=True)
        return lambda texts: ([*_matches(matcher, text, shortest)] for text in texts)
    listed = json.loads(separators)
    splitters = [compile_pattern(each, longest=True) for each in listed]
    characters = [each.strip("[\\]") for each in listed if re.fullmatch(_ONE_CHARACTER, each)]
    if len(characters) == len(listed) > 0:
        return partial(_between, characters, shortest)

    def split(text: str) -> list[str]:
        pieces = [text]
        for splitter in splitters:
            pieces = [x for piece in pieces for x in _gaps(splitter, piece) if len(x) >= shortest]
        return pieces

    return partial(map, split)


def _between(characters: list[str], shortest: int, texts: list[str]) -> Iterator[list[str]]:
    first, *others = characters
    for text in texts:
        for other in others:
            text = text.replace(other, first)
        yield [piece for piece in text.split(first) if len(piece) >= shortest]


def _runs(blanks: bytes, shortest: int, texts: list[str]) -> Iterable[list[str]]:
    """All the texts are blanked at once, with a NUL between each two."""
    if (joined := "\0".join(texts)).count("\0") >= len(texts):
        joined = "\0".join(text.replace("\0", " ") for text in texts)
    rows = map(str.split, _utf8(joined).translate(blanks).decode().split("\0")[: len(texts)])
    return rows if shortest == 1 else ([x for x in row if len(x) >= shortest] for row in rows)


def _matches(compiled: Any, text: str, shortest: int) -> Iterator[str]:
    """After a match that is too short, the search goes on from its second character."""
    data, start = _utf8(text), 0
    while start < len(data) and (match := compiled.search(data, start)):
        token = match.group().decode(errors="surrogateescape")
        if len(token) >= shortest:
            yield token
        start = match.end() if len(token) >= shortest else _next_character(data, match.start())


def _gaps(compiled: Any, text: str) -> Iterator[str]:
    """An empty match takes the character after it for the separator."""
    data, start = _utf8(text), 0
    while start < len(data):
        match = compiled.search(data, start)
        begin, end = match.span() if match else (len(data), len(data))
        yield data[start:begin].decode(errors="surrogateescape")
        start = end if end > begin else _next_character(data, end)


def _next_character(data: bytes, at: int) -> int:
    return at + (len(_utf8(data[at : at + 4].decode(errors="surrogateescape")[:1])) or 1)


CALLABLE: list[Callable[..., Any]] = [
    *(encode, decode, find, reshape_strings, flatten_strings, concatenate_strings),
    *(split_strings, normalize_strings, match_strings, format_numbers, parse_numbers),
    *(hash_strings, tokenize, equal_strings),
]
