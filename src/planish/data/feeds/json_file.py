"""Reads inputs from JSON: nested lists, or the `shape` and `data` of an inference request."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from planish.data.values import widened
from planish.errors import InputError
from planish.executable.signature import Port
from planish.ir.dtypes import Array, Container, DType

_INTEGER = re.compile(r"-?\d{1,20}")
_DECIMAL = re.compile(r"-?(\d+(\.\d+)?(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)


def parse(data: bytes) -> Any:
    """Given bytes, `json` finds the encoding itself: UTF-8 or UTF-16, with a BOM or without."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError("it is empty") from None
        if not re.search(r"(?m)^\s*[\[{]", error.doc):
            raise ValueError(
                "it is not .npz, .npy or JSON, and CSV and other tables of text are not read; "
                "save it with numpy.save, or as Parquet for `planish run`"
            ) from None
        raise ValueError(f"it is not .npz or .npy, nor valid JSON: {error}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not .npz or .npy, nor JSON in UTF-8 or UTF-16: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    items: dict[str, Any] = {}
    for key, value in pairs:
        if key in items:
            raise ValueError(f"it has the key {key!r} twice")
        items[key] = value
    return items


def named_values(document: dict[str, Any], ports: Mapping[str, Port]) -> Iterator[tuple[str, Any]]:
    items = list(document.items())
    match None if "inputs" in ports else document.get("inputs"):
        case dict() as columns:
            items = list(columns.items())
        case [{"name": _}, *_] as tensors if all(isinstance(each, dict) for each in tensors):
            items = [(str(each.get("name")), each) for each in tensors]
    return ((name, value_for(item, name, ports)) for name, item in items)


def value_for(item: Any, name: str, ports: Mapping[str, Port]) -> Any:
    return _value(item, ports[name], ports[name].containers) if name in ports else item


def _value(item: Any, port: Port, containers: Sequence[Container]) -> Any:
    match containers, item:
        case [], {"shape": list() as shape, "data": data}:
            flat = _tensor(data, port)
            sizes_valid = all(type(size) is int and size >= 0 for size in shape)
            if not sizes_valid or flat.size != math.prod(shape):
                raise InputError(f"input {port.name!r} has {flat.size} values for shape {shape}")
            return flat.reshape(shape)
        case [], _:
            return _tensor(item, port)
        case [Container.optional, *inner], _:
            return None if item is None else _value(item, port, inner)
        case [Container.sequence, *inner], list():
            return [_value(each, port, inner) for each in item]
        case [Container.integer_map | Container.string_map as kind, *inner], dict():
            key_type = int if kind is Container.integer_map else str
            return {key_type(key): _value(each, port, inner) for key, each in item.items()}
    raise InputError(f"input {port.name!r} must be a {containers[0]}, not {json.dumps(item):.40}")


def _tensor(item: Any, port: Port) -> Array:
    """Decimals are rounded to the input's type, for text has none of its own."""
    cells = np.array(item, object)
    dtype = DType.of(port.dtype or np.dtype(np.float32))
    for place, cell in enumerate(cells.ravel()):
        if isinstance(cell, str) and dtype is not DType.string:
            cell = cells.flat[place] = _unquoted(cell)
        if isinstance(cell, list):
            raise InputError(f"input {port.name!r} has rows of unequal length")
        if not _suits(cell, dtype):
            raise _misfit(cells, place, port.name, dtype)
    if dtype is DType.string:
        return cells
    with np.errstate(all="ignore"):
        exact = cells.astype(np.float64 if dtype.is_float else dtype.compute.numpy)
        array = exact.astype(dtype.numpy)
    overflowed = np.flatnonzero(np.isfinite(exact) != np.isfinite(widened(array)))
    if overflowed.size:
        raise _misfit(cells, int(overflowed[0]), port.name, dtype)
    return array


def _unquoted(text: str) -> str | int | float:
    """Many writers quote what JavaScript's numbers cannot hold: int64, NaN and the infinities."""
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) else text


def _suits(cell: Any, dtype: DType) -> bool:
    if isinstance(cell, str):
        return dtype is DType.string
    if dtype is DType.string or not isinstance(cell, int | float):
        return False
    if dtype.is_float:
        return isinstance(cell, float) or cell.bit_length() < 1024
    low, high = dtype.limits
    return low <= cell <= high and cell == int(cell)


def _misfit(cells: Array, place: int, name: str, dtype: DType) -> InputError:
    index = [int(i) for i in np.unravel_index(place, cells.shape)]
    shown = json.dumps(cells.ravel()[place])
    return InputError(f"input {name!r} has {shown:.40} at {index}, which is no {dtype} value")
