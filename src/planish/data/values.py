"""Flattens, describes and saves the values that go in and out of a model."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.executable.signature import Port
from planish.ir.dtypes import Array, DType
from planish.system.disk import replacing
from planish.text import printable


def tensors_in(values: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """Yield every tensor. One in a sequence or a map is named `NAME[KEY]`."""
    for name, value in values.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from tensors_in({f"{name}[{key}]": item for key, item in items})
        elif value is not None:
            yield name, np.asarray(value)


def widened(array: Array) -> Array:
    """Return the same numbers in a type that NumPy can compute with and save."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(DType.of(array.dtype).compute.numpy)


def describe(dtype: np.dtype[Any] | None, shape: Sequence[int | str | None] | None) -> str:
    name = "?" if dtype is None else "string" if dtype.kind in "OUST" else dtype.name
    sizes = ["..."] if shape is None else ["?" if size is None else str(size) for size in shape]
    return printable(f"{name}[{', '.join(sizes)}]")


def describe_all(values: Mapping[str, Any]) -> str:
    tensors = (f"{name} {describe(x.dtype, x.shape)}" for name, x in tensors_in(values))
    return printable(", ".join(tensors))


def describe_port(port: Port) -> str:
    return " of ".join([*port.containers, describe(port.dtype, port.shape)])


def save_npz(path: str | Path, values: Mapping[str, Any]) -> None:
    """`np.savez` would add a suffix to the path, and cannot store a tensor named "file"."""
    tensors = list(tensors_in(values))
    _check_storable(tensors)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in tensors:
            plain = array.astype(str) if array.dtype == object else widened(array)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain, allow_pickle=False)


def _check_storable(tensors: Sequence[tuple[str, Array]]) -> None:
    """Refuse what NumPy would read back as something else."""
    keys: dict[str, str] = {}
    for name, array in tensors:
        for key in (name, f"{name}.npy"):  # NumPy finds an array by either.
            if key in keys:
                raise InputError(f"{keys[key]!r} and {name!r} would have one name in a .npz file")
            keys[key] = name
        # Zip cuts a name at a NUL, and turns Windows' backslashes into slashes.
        if zipfile.ZipInfo(name).filename != name or re.search(r"[\ud800-\udfff]", name):
            raise InputError(f"a .npz file cannot hold the name {name!r}")
        if array.dtype == object and any(str(item).endswith("\0") for item in array.flat):
            raise InputError(f"a .npz file cannot hold the strings of {name!r}: one ends in NUL")
