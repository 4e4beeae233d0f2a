"""The functions of a `HostCall`: containers, strings, entropy and images, but no arithmetic.

No function changes its arguments. One that cannot do its work raises ValueError or LookupError.
"""

from __future__ import annotations

import io
import os
from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise, repeat
from operator import setitem
from typing import Any, TypeVar

import numpy as np

from planish.extras import needing
from planish.ir import host_strings
from planish.ir.dtypes import Array, DType

F = TypeVar("F", bound=Callable[..., Any])

_MANY_ROWS = 16
_MOST_SPELLED_KEYS = 15

FUNCTIONS = {function.__name__: function for function in host_strings.CALLABLE}
"""Each returns its one result, or a tuple of several."""

FRESH = {
    *("decode", "zip_rows", "concatenate_strings", "equal_strings", "split_strings"),
    *("normalize_strings", "match_strings", "format_numbers", "tokenize"),
}
"""Their results share no memory with anything, so they need no copy on their way to the caller."""


def _callable(function: F) -> F:
    FUNCTIONS[function.__name__] = function
    return function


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
    if new_axis:
        return np.stack(items, axis)
    return np.concatenate([x for x in items if x.shape[axis]] or items[:1], axis)


@_callable
def split(x: Array, sizes: Array, *, axis: int, keep_axis: int) -> list[Array]:
    """`sizes` is that of each part, or one for all but the last."""
    total, each = x.shape[axis], sizes.tolist()
    if sizes.ndim == 0 and each > 0:
        each = [min(each, total - start) for start in range(0, total, each)]
    if not isinstance(each, list) or min(each, default=0) < 0 or sum(each) != total:
        raise ValueError(f"cannot split a size of {total} into {each}")
    before = (slice(None),) * (axis % x.ndim)
    parts = [x[*before, start:stop] for start, stop in pairwise(accumulate(each, initial=0))]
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
    names, is_short = keys.tolist(), len(rows) < _MANY_ROWS
    if 0 < len(names) <= _MOST_SPELLED_KEYS:
        # A list for each of many rows would keep the garbage collector busy.
        each = rows.tolist() if is_short else zip(*rows.T.tolist(), strict=True)
        return _dict_maker(len(names))(each, *names)
    if is_short:
        return [*map(dict, map(zip, repeat(names), rows.tolist()))]
    # Filling copies of one dict, a column at a time, takes half as long.
    maps = [*map(dict.copy, repeat(dict.fromkeys(names), len(rows)))]
    for name, column in zip(names, rows.T.tolist(), strict=True):
        deque(map(setitem, maps, repeat(name), column), 0)
    return maps


@cache
def _dict_maker(count: int) -> Callable[..., list[dict[Any, Any]]]:
    """Python's quickest way to make a small dict is to spell out its keys and values."""
    keys, values = (", ".join(f"{letter}{n}" for n in range(count)) for letter in "kv")
    items = ", ".join(f"k{n}: v{n}" for n in range(count))
    source = f"lambda rows, {keys}: [{{{items}}} for {values}, in rows]"
    maker: Callable[..., list[dict[Any, Any]]] = eval(source)
    return maker


@_callable
def entries(mapping: dict[Any, Any], *, keys: str, values: str) -> tuple[Array, Array]:
    """Return the keys in order, and their values, as tensors of the types named."""
    ordered = sorted(mapping)
    return np.array(ordered, DType[keys].numpy), np.array(
        [mapping[key] for key in ordered], DType[values].numpy
    )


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
