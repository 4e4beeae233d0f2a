"""The functions of a `HostCall`: containers, strings, entropy and images, but no arithmetic.

No function changes its arguments. One that cannot do its work raises ValueError or LookupError.
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from planish.extras import needing
from planish.ir.dtypes import Array, DType

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Each returns its one result, or a tuple of several."""


def _callable(function: F) -> F:
    FUNCTIONS[function.__name__] = function
    return function


def _each(function: Callable[[Any], Any], x: Array, dtype: Any = object) -> Array:
    return np.array([function(item) for item in x.flat], dtype).reshape(x.shape)


# Sequences, optionals and maps


@_callable
def pack(*items: Any) -> list[Any]:
    return list(items)


@_callable
def length(items: list[Any]) -> Array:
    return np.array(len(items), np.int64)


def _place(position: int, count: int, *, or_end: bool = False) -> int:
    if not -count <= position < count + or_end:
        raise IndexError(f"position {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position


@_callable
def item(items: list[Any], position: int) -> Any:
    return items[_place(position, len(items))]


@_callable
def insert(items: list[Any], new: Any, position: int | None = None) -> list[Any]:
    count = len(items)
    place = count if position is None else _place(position, count, or_end=True)
    return [*items[:place], new, *items[place:]]


@_callable
def erase(items: list[Any], position: int) -> list[Any]:
    place = _place(position, len(items))
    return items[:place] + items[place + 1 :]


@_callable
def join(items: list[Array], *, axis: int, new_axis: int) -> Array:
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


@_callable
def split(x: Array, sizes: Array, *, axis: int, keep_axis: int) -> list[Array]:
    """`sizes` is that of each part, or one for all but the last."""
    total, each = x.shape[axis], sizes.tolist()
    if sizes.ndim == 0 and each > 0:
        each = [min(each, total - start) for start in range(0, total, each)]
    if not isinstance(each, list) or min(each, default=0) < 0 or sum(each) != total:
        raise ValueError(f"cannot split a size of {total} into {each}")
    parts = np.split(x, np.cumsum(each[:-1], dtype=np.int64), axis)[: len(each)]
    return parts if keep_axis else [part.squeeze(axis) for part in parts]


@_callable
def optional(content: Any = None) -> Any:
    return content


@_callable
def has_content(content: Any) -> Array:
    return np.array(content is not None)


@_callable
def content(content: Any) -> Any:
    if content is None:
        raise ValueError("the optional is empty")
    return content


@_callable
def rank(x: Array) -> Array:
    return np.array(x.ndim, np.int64)


@_callable
def zip_rows(keys: Array, rows: Array) -> list[dict[Any, Any]]:
    return [dict(zip(keys.tolist(), row, strict=True)) for row in rows.tolist()]


@_callable
def entries(mapping: dict[Any, Any], *, keys: str, values: str) -> tuple[Array, Array]:
    """Return the keys in order, and their values, as tensors of the types named."""
    ordered = sorted(mapping)
    return np.array(ordered, DType[keys].numpy), np.array(
        [mapping[key] for key in ordered], DType[values].numpy
    )


# Strings


@_callable
def encode(*tensors: Array) -> tuple[Array, ...]:
    """Return the sorted table of all the strings and "", and each tensor as indices into it."""
    table = np.array(sorted({""}.union(*(x.flat for x in tensors))), object)
    return table, *(find(table, x) for x in tensors)


@_callable
def decode(table: Array, indices: Array) -> Array:
    return np.asarray(table[indices], object)


@_callable
def find(table: Array, x: Array) -> Array:
    """Return where a sorted table has each string, or the table's size if it lacks it."""
    places = np.searchsorted(table, x.ravel()).astype(np.int64)
    inside = places < len(table)
    inside[inside] = table[places[inside]] == x.ravel()[inside]
    return np.where(inside, places, len(table)).reshape(x.shape)


@_callable
def concatenate_strings(a: Array, b: Array) -> Array:
    return np.asarray(a + b, object)


@_callable
def split_strings(x: Array, *, delimiter: str, most_splits: int) -> tuple[Array, Array]:
    rows = [string.split(delimiter or None, most_splits) for string in x.flat]
    width = max(map(len, rows), default=0)
    parts = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return parts.reshape(*x.shape, width), np.array([*map(len, rows)], np.int64).reshape(x.shape)


@_callable
def normalize_strings(x: Array, stopwords: Array, *, case: str, case_sensitive: int) -> Array:
    fold = str if case_sensitive else str.lower
    change = {"lower": str.lower, "upper": str.upper}.get(case, str)
    dropped = {fold(word) for word in stopwords.flat}
    kept = [change(word) for word in x.flat if fold(word) not in dropped] or [""]
    return np.array(kept, object).reshape(*x.shape[:-1], len(kept))


def compile_pattern(pattern: str) -> Any:
    with needing("host", "a regular expression"):
        import re2
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"the pattern {pattern!r} is not valid: {error}") from None


@_callable
def match_strings(x: Array, *, pattern: str) -> Array:
    compiled = compile_pattern(pattern)
    return _each(lambda string: compiled.fullmatch(string) is not None, x, bool)


@_callable
def format_numbers(x: Array) -> Array:
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    if x.dtype.kind != "f":
        return _each(lambda number: str(int(number)), x)
    return _each(lambda number: special.get(str(number), str(number).removesuffix(".0")), x)


@_callable
def parse_numbers(x: Array, *, dtype: str) -> Array:
    def whole(string: str) -> int:
        return int(string) if string.strip().lstrip("+-").isdecimal() else int(float(string))

    return _each(float if DType[dtype].is_float else whole, x, DType[dtype].numpy)


# Randomness


@_callable
def fresh_key() -> Array:
    return np.array(int.from_bytes(os.urandom(8)), np.uint64)


# Images

_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


@_callable
def decode_image(data: Array, *, pixel_format: str) -> Array:
    """What cannot be decoded gives an image of no pixels."""
    with needing("host", "decoding an image"):
        from PIL import Image
    grey = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(data.tobytes()), formats=_IMAGE_FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return np.zeros((0, 0, 1 if grey else 3), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
