"""Stores the compiler's own objects by reflection, so only the same source can read them back.

The result is a table in which each row makes one object from earlier ones: `[kind, *fields]`. A
field is a plain value, or `[number]` for that row's object.
"""

from __future__ import annotations

import dataclasses
import enum
import importlib
import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from planish.errors import ModelError
from planish.ir.terms import Term

_PACKAGE = "planish."
_MODULES = {
    *(f"executable.cpu.{name}" for name in ("code", "matmul_units", "target")),
    *("executable.executable", "executable.guards"),
    *(f"ir.{name}" for name in ("control", "dims", "dtypes", "expr")),
    *(f"ir.{name}" for name in ("forms", "graph", "reductions", "scalar")),
    *(f"executable.gpu.{name}" for name in ("candidates", "code", "libraries", "target")),
}
"""Reading makes objects of no other classes than theirs."""

_COLLECTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "frozenset": frozenset,
    "dict": lambda items: dict(zip(items[::2], items[1::2], strict=True)),
}


@cache
def fingerprint() -> str:
    """Return a digest of planish's source. With none on disk, it is this process's alone."""
    digest = xxhash.xxh3_128(b"" if os.path.isfile(__file__) else os.urandom(16))
    for folder, inner, files in os.walk(Path(__file__).parents[2]):
        inner[:] = sorted(set(inner) - {"__pycache__", "cli", "data", "integrations", "tools"})
        for name in sorted(files):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


def store(root: Any) -> list[Any]:
    rows: list[Any] = []
    _field(root, rows, {})
    return rows


def _field(x: Any, rows: list[Any], numbers: dict[int, int]) -> Any:
    if x is None or type(x) in (bool, int, float, str, bytes) or isinstance(x, np.ndarray):
        return x
    if id(x) not in numbers:
        kind, fields = _taken_apart(x)
        rows.append([kind, *(_field(each, rows, numbers) for each in fields)])
        numbers[id(x)] = len(rows) - 1
    return [numbers[id(x)]]


def _taken_apart(x: Any) -> tuple[str, Sequence[Any]]:
    cls = type(x)
    if cls is dict:
        return "dict", [part for item in x.items() for part in item]
    if cls in (list, tuple, frozenset):
        return cls.__name__, [*x]
    kind = f"{cls.__module__.removeprefix(_PACKAGE)}.{cls.__name__}"
    _maker(kind)
    if isinstance(x, enum.Enum):
        return kind, [x.name]
    if isinstance(x, Term | tuple):
        return kind, x.fields if isinstance(x, Term) else x
    return kind, [getattr(x, each.name) for each in dataclasses.fields(x)]


def restore(rows: Sequence[Sequence[Any]]) -> Any:
    made: list[Any] = []
    for kind, *fields in rows:
        made.append(_maker(kind)([made[x[0]] if type(x) is list else x for x in fields]))
    return made[-1]


@cache
def _maker(kind: str) -> Callable[[list[Any]], Any]:
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind]
    module, _, name = kind.rpartition(".")
    cls: Any = module in _MODULES and getattr(importlib.import_module(_PACKAGE + module), name)
    if not isinstance(cls, type) or cls.__module__ != _PACKAGE + module:
        raise ModelError(f"a saved program cannot hold a {kind}")
    if issubclass(cls, enum.Enum):
        return lambda fields: cls[fields[0]]
    if dataclasses.is_dataclass(cls):
        names = [each.name for each in dataclasses.fields(cls)]
        return lambda fields: cls(**dict(zip(names, fields, strict=True)))
    return lambda fields: cls(*fields)
