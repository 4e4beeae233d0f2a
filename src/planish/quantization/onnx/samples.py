"""Reads and checks the inputs on which a model is calibrated or measured."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from planish.data.feeds.conversion import converted
from planish.data.feeds.files import files_meant_by, read_unconverted, with_right_names
from planish.data.values import tensors_in, widened
from planish.errors import InputError
from planish.executable.signature import Feeds, Port
from planish.ir.dtypes import Array

Sample: TypeAlias = str | os.PathLike[str] | Feeds
Data: TypeAlias = Sample | Iterable[Sample]

_BATCH = re.compile(r"batch|^[nb]$|^s\d+$|^unk|^$", re.IGNORECASE)
"""How exporters name a first dimension along which the items are independent."""
_ELEMENTS_IN_A_RUN = 1024


def listed(data: Data | None, what: str) -> list[Sample]:
    if data is None:
        return []
    is_one = isinstance(data, str | os.PathLike | Mapping)
    items = [data] if is_one or not isinstance(data, Iterable) else list(data)
    if not items:
        raise InputError(f"the {what} is empty")
    for item in items:
        if not isinstance(item, str | os.PathLike | Mapping):
            raise InputError(
                f"the {what} must be paths or dicts of arrays, not {type(item).__name__}"
            )
    return items  # type: ignore[return-value]


def paths_in(samples: Iterable[Sample]) -> list[Path]:
    specs = (os.fspath(sample) for sample in samples if not isinstance(sample, Mapping))
    return [path for spec in specs for path in files_meant_by(spec)]


def read_samples(samples: Sequence[Sample], ports: Sequence[Port], what: str) -> list[Feeds]:
    """Return the feeds of each run. A large batch takes several, which bounds the memory."""
    runs: list[Feeds] = []
    for number, sample in enumerate(samples):
        try:
            feeds = _read(sample, ports)
            _check_values(feeds)
            runs += (
                {port.name: converted(run[port.name], port) for port in ports}
                for run in _split(feeds, ports)
            )
        except InputError as error:
            which = f"item {number}" if isinstance(sample, Mapping) else repr(os.fspath(sample))
            raise InputError(f"the {what} ({which}): {error}") from None
    return runs


def _read(sample: Sample, ports: Sequence[Port]) -> dict[str, Any]:
    if isinstance(sample, Mapping):
        feeds = with_right_names(dict(sample), ports)
    else:
        feeds = read_unconverted([os.fspath(sample)], ports)
    for port in (port for port in ports if not port.containers):
        try:
            array = np.asarray(feeds[port.name])
        except (ValueError, TypeError) as error:
            raise InputError(f"input {port.name!r} is not an array: {error}") from None
        # These are only examples, so rounding them does no harm.
        is_rounded = array.dtype.kind == "f" and widened(np.zeros(0, port.dtype)).dtype.kind == "f"
        feeds[port.name] = array.astype(port.dtype, copy=False) if is_rounded else array
    return feeds


def _check_values(feeds: Feeds) -> None:
    tensors = dict(tensors_in(feeds))
    for name, x in tensors.items():
        # A cache may be empty, but not along its first axis.
        if x.shape[:1] == (0,) or not any(each.size for each in tensors.values()):
            raise InputError(f"input {name!r} is empty: its shape is {list(x.shape)}")
        if widened(x).dtype.kind == "f" and len(places := np.argwhere(np.isnan(widened(x)))):
            raise InputError(f"input {name!r} holds NaN, first at {places[0].tolist()}")


def _split(feeds: dict[str, Array], ports: Sequence[Port]) -> Iterator[Feeds]:
    sizes = {x.shape[:1] for x in feeds.values() if isinstance(x, np.ndarray)}
    shapes = [None if port.containers else port.shape for port in ports]
    if len(sizes) != 1 or () in sizes or None in shapes:
        yield feeds
        return
    [(count,)] = sizes
    if all(feeds[port.name].ndim == len(port.shape or ()) + 1 for port in ports):
        for item in range(count):
            yield from _split({name: x[item, ...] for name, x in feeds.items()}, ports)
        return
    firsts = {shape[0] if shape else 0 for shape in shapes}
    if all(not isinstance(first, int) and _BATCH.search(first or "") for first in firsts):
        step = max(1, _ELEMENTS_IN_A_RUN * count // sum(x.size for x in feeds.values()))
    elif (
        len(firsts) == 1 and isinstance(first := firsts.pop(), int) and first and not count % first
    ):
        step = first
    else:
        step = count
    for start in range(0, count, step):
        yield {name: x[start : start + step] for name, x in feeds.items()}
