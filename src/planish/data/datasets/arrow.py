"""Converts columns between Arrow and NumPy. A tensor in a row is lists of lists."""

from __future__ import annotations

import json
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from planish.errors import InputError
from planish.executable.signature import Port
from planish.ir.dtypes import Array, Container


def to_numpy(column: Any, field: Any) -> Array:
    """Rows of different shapes are an array of objects, in which a null is None."""
    kind, details = (
        (field.metadata or {}).get(b"ARROW:extension:" + key, b"") for key in (b"name", b"metadata")
    )
    if isinstance(column, pa.FixedShapeTensorArray) and len(column) and not column.null_count:
        tensors: Array = column.to_numpy_ndarray()
        return tensors
    if isinstance(column, pa.ExtensionArray):  # Ray's are, once Ray Data has been imported.
        if (kind := column.type.extension_name.encode()).startswith(b"ray."):
            details = column.type.__arrow_ext_serialize__()
        column = column.storage
    if kind.startswith(b"ray.data.arrow_variable_shaped_tensor"):
        return _shaped(_nested(column.field("data")), column.field("shape").to_pylist())
    if kind.startswith(b"ray.data.arrow_tensor"):
        return _shaped(_nested(column), [json.loads(details)] * len(column))
    return _nested(column)


def _shaped(rows: Array, shapes: list[Any]) -> Array:
    pairs = zip(rows, shapes, strict=True)
    return _objects([None if row is None else row.reshape(shape) for row, shape in pairs])


def _nested(column: Any) -> Array:
    if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        # NumPy would have NaN for a null.
        return _objects(column.to_pylist()) if column.null_count else np.asarray(column)
    items, lengths = _nested(column.flatten()), column.value_lengths().to_pylist()
    if len(set(lengths)) == 1 and not column.null_count:
        return items.reshape(len(column), lengths[0], *items.shape[1:])
    bounds = pairwise(np.cumsum([0, *(length or 0 for length in lengths)]))
    pairs = zip(lengths, bounds, strict=True)
    return _objects([None if size is None else items[start:end] for size, (start, end) in pairs])


def _objects(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def to_arrow(column: Array, port: Port) -> Any:
    """The type does not depend on the sizes, so every part of a file has the same."""
    if port.containers:
        key = pa.string() if Container.string_map in port.containers else pa.int64()
        return pa.array([[*row.items()] for row in column], pa.map_(key, _element(port.dtype)))
    if column.dtype == object and column.size and isinstance(column[0], np.ndarray):
        shapes = np.array([row.shape for row in column])
        elements = np.concatenate([row.ravel() for row in column])
    else:
        shapes = np.tile(np.array(column.shape[1:], np.int64), (len(column), 1))
        elements = column.ravel()
    try:
        array = pa.array(elements, _element(elements.dtype))
    except UnicodeEncodeError as error:
        raise InputError(
            f"the output {port.name!r} holds {error.object!r:.60}, which is not UTF-8"
        ) from None
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        array = pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), array)
    return array


def _element(dtype: np.dtype[Any] | None) -> Any:
    return pa.large_string() if np.dtype(dtype).kind == "O" else pa.from_numpy_dtype(dtype)
