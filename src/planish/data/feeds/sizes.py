"""Chooses usable sizes for a model's dynamic dimensions."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from planish.errors import InputError
from planish.executable.guards import NeedsExampleError
from planish.executable.signature import Port, Source, is_named, own_name
from planish.ir.dims import Symbol
from planish.ir.graph import Requirement
from planish.ir.requirements import holds
from planish.ops.inputs import pin_shapes

Shapes: TypeAlias = dict[str, tuple[int, ...]]
_Key: TypeAlias = str | tuple[str, int]
"""A dimension's name, or if it has none its input and axis."""


class _Scale(NamedTuple):
    length: int
    side: int
    """Of a picture."""


_SCALES = [
    _Scale(128, 224),
    _Scale(16, 64),
    _Scale(4, 32),
    _Scale(512, 256),
    _Scale(16000, 512),
    _Scale(1, 1),
]
"""The usual first; then for short position tables, frames or seconds of audio, and one step."""
_MOST_ELEMENTS = 1 << 24
_LARGEST_SOUGHT = 1024


def candidate_shapes(
    source: Source, asked: Mapping[str, Sequence[int]], batch: int
) -> Iterator[Shapes]:
    """Yield shapes for all inputs, the likeliest first. `asked` is by input or by dimension."""
    ports = source.inputs
    asked = {own_name(name, ports): sizes for name, sizes in asked.items()}
    pinned = _pinned(ports, asked)
    places = {
        key: (port, axis) for port in ports[::-1] for axis, key in enumerate(_keys(port, asked))
    }
    free = {key: at for key, at in places.items() if not isinstance(key, int) and key not in pinned}
    symbols, requirements = _requirements(source) if free else ({}, [])
    seen: list[Shapes] = []
    for scale in _SCALES:
        sizes = {key: _usual(*place, scale, batch, asked) for key, place in free.items()} | pinned
        sizes |= {key: _total(key, sizes) for key in free}
        _satisfy(requirements, sizes, {s: k for s, k in symbols.items() if k in free}, symbols)
        shapes = {
            port.name: tuple(k if isinstance(k, int) else sizes[k] for k in _keys(port, asked))
            for port in ports
        }
        is_modest = max(map(math.prod, shapes.values()), default=0) <= _MOST_ELEMENTS
        if shapes not in seen and (is_modest or scale is _SCALES[-1]):
            seen.append(shapes)
            yield shapes


def _keys(port: Port, asked: Mapping[str, Sequence[int]]) -> list[_Key | int]:
    """An input of unknown rank is taken for a matrix."""
    shape = [None] * len(asked.get(port.name, (0, 0))) if port.shape is None else port.shape
    return [
        size if isinstance(size, int) or is_named(size) else (port.name, axis)
        for axis, size in enumerate(shape)
    ]


def _pinned(ports: Sequence[Port], asked: Mapping[str, Sequence[int]]) -> dict[_Key, int]:
    inputs = {port.name: port for port in ports}
    dimensions = {size: None for p in ports for size in p.shape or () if is_named(size)}
    pinned: dict[_Key, int] = {}
    for name, sizes in asked.items():
        if name in inputs:
            pin_shapes(ports, {name: sizes})
            pairs = list(zip(_keys(inputs[name], asked), sizes, strict=True))
        elif name in dimensions and len(sizes) == 1:
            pairs = [(name, sizes[0])]
        else:
            raise InputError(
                f"--shape names {name!r}; it takes a shape for one of the inputs {list(inputs)}, "
                f"or one size for one of the dimensions {list(dimensions)}"
            )
        for key, size in pairs:
            if not isinstance(key, int) and pinned.setdefault(key, size) != size:
                raise InputError(f"--shape makes {key!r} both {pinned[key]} and {size}")
    return pinned


def _usual(
    port: Port, axis: int, scale: _Scale, batch: int, asked: Mapping[str, Sequence[int]]
) -> int:
    keys = _keys(port, asked)
    name = str(keys[axis]).lower() if isinstance(keys[axis], str) else ""
    alike = [shape for shape in asked.values() if len(shape) == len(keys) > 1]
    if alike and not name:
        return alike[0][axis]
    if "batch" in name or (not name and re.fullmatch(r"(.*_)?(state|hidden|[hc]0?)", port.name)):
        return batch
    if re.search("seq|len|time|token|frame|sample", name):
        return scale.length
    if re.search("height|width", name) or (len(keys) == 4 and axis > 1):
        return scale.side
    if "channel" in name or (len(keys) == 4 and axis == 1):
        return 3
    return batch if axis == 0 and len(keys) > 1 else scale.length


def _total(key: _Key, sizes: Mapping[_Key, int]) -> int:
    """Decoders name the length of their mask "past_length + 1" or "total_length"."""
    if not isinstance(key, str):
        return sizes[key]
    parts = [part.strip() for part in key.split("+")]
    if key.startswith("total_"):
        parts = [key.replace("total_", "past_"), key.removeprefix("total_")]
    if len(parts) == 2 and parts[0].startswith("past_") and parts[1] == "1":
        # The name tells of the first export's single step; the step's own length may be dynamic.
        step = parts[0].removeprefix("past_")
        parts[1] = step if step in sizes else "1"
    if all(part in sizes or part.isdecimal() for part in parts):
        return sum(sizes[part] if part in sizes else int(part) for part in parts)
    return sizes[key]


def _requirements(source: Source) -> tuple[dict[Symbol, _Key], list[Requirement]]:
    """Return what the likeliest graph requires of its inputs' sizes, and what each symbol is."""
    with contextlib.suppress(NeedsExampleError):
        graph, _ = source.build(None)
        symbols = {
            dim: key
            for port, value in zip(source.inputs, graph.inputs, strict=False)
            for key, dim in zip(_keys(port, {}), value.shape, strict=False)
            if isinstance(dim, Symbol) and not isinstance(key, int)
        }
        return symbols, [r for r in graph.requirements if r.condition.variables <= symbols.keys()]
    return {}, []


def _satisfy(
    requirements: Sequence[Requirement],
    sizes: dict[_Key, int],
    free: Mapping[Symbol, _Key],
    symbols: Mapping[Symbol, _Key],
) -> None:
    """Meet each requirement in turn, by moving one of its sizes, or all of them, the least way."""

    def are_met(some: Sequence[Requirement], change: Mapping[_Key, int]) -> bool:
        bound = {symbol: change.get(key, sizes[key]) for symbol, key in symbols.items()}
        return all(holds(requirement.condition, bound) for requirement in reversed(some))

    for count, requirement in enumerate(requirements, 1):
        if are_met([requirement], {}):
            continue
        keys = [key for symbol, key in free.items() if symbol in requirement.condition.variables]
        groups = [keys[start:] for start in range(len(keys))][::-1] + [[key] for key in keys[:-1]]
        sought = {*range(1, _LARGEST_SOUGHT + 1), *sizes.values()}
        changes = (
            dict.fromkeys(group, size)
            for group in groups
            for size in sorted(sought, key=lambda size: abs(size - sizes[group[0]]))
        )
        change = next((each for each in changes if are_met(requirements[:count], each)), None)
        if change is None:
            return
        sizes.update(change)
