"""Checks a call's inputs against the model's ports."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from operator import countOf
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.executable.signature import Port, Source, fits, listed_names, own_name
from planish.ir.dtypes import Array, Container
from planish.runtime.device import Device

_STRINGS = np.dtype(object)
_ARRAYS = (np.ndarray, np.generic)


def accept(
    feeds: Mapping[str, Any], source: Source, device: Device, donated: Collection[str] = ()
) -> dict[str, Any]:
    """Return the inputs, in the ports' order, as tensors that the device's code can read.

    Those that are `donated` keep their strides.
    """
    ports = source.inputs
    if type(feeds) is dict and len(feeds) == len(ports):
        ready: dict[str, Any] = {}
        for port in ports:
            x = ready[port.name] = feeds.get(port.name)
            if type(x) is np.ndarray:
                is_ready = x.dtype == port.dtype and x.flags.c_contiguous
            else:
                is_ready = device.takes(x, port.dtype, keep_strides=port.name in donated)
            if not is_ready or port.containers:
                break
            if port.dtype is _STRINGS and not _are_strings(ready[port.name]):
                break
        else:  # The usual call, which has nothing to convert.
            return ready
    if not isinstance(feeds, Mapping):
        raise InputError(f"inputs must be a dict from name to array, not {type(feeds).__name__}")
    if len(feeds) != len(ports) or not all(port.name in feeds for port in ports):
        feeds = _by_own_names(feeds, ports + source.overridable)
        ports += tuple(port for port in source.overridable if port.name in feeds)
        feeds = {port.name: None for port in ports if _is_optional(port)} | dict(feeds)
        if feeds.keys() != {port.name for port in ports}:
            raise InputError(_wrong_names(list(feeds), [port.name for port in ports]))
    return {
        port.name: _contents(feeds[port.name], port, device)
        if port.containers
        else _tensor(feeds[port.name], port, device, keep_strides=port.name in donated)
        for port in ports
    }


def _are_strings(x: Array) -> bool:
    return countOf(map(type, x.ravel().tolist()), str) == x.size


def donated_names(donate: Collection[str] | None, source: Source) -> set[str]:
    ports = source.inputs + source.overridable
    names, donated = (
        {port.name for port in ports},
        set(() if donate is None else listed_names(donate, "donate")),
    )
    if not donated <= names:
        donated = {own_name(name, ports) for name in donated}
        for name in donated - names:
            raise InputError(f"donate names {name!r}, but the inputs are {sorted(names)}")
    return donated


def overlapping(donated: Collection[str], feeds: Mapping[str, Any], source: Source) -> set[str]:
    """Return the donated inputs that share memory with one that a runner cannot see for itself.

    Those are the items of sequences, and strided arrays, of which it gets a copy.
    """
    ports = source.inputs + source.overridable
    unseen = [
        x
        for name, fed in feeds.items()
        if name not in donated and own_name(name, ports) not in donated
        for x in (fed if isinstance(fed, list | tuple) else [fed])
        if isinstance(x, np.ndarray) and not (x is fed and x.flags.c_contiguous)
    ]
    return {
        own_name(name, ports)
        for x in unseen
        for name, fed in feeds.items()
        if isinstance(fed, np.ndarray) and np.may_share_memory(x, fed)
    }.intersection(donated)


def _by_own_names(feeds: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Any]:
    renamed = {own_name(name, ports): fed for name, fed in feeds.items()}
    if len(renamed) < len(feeds):
        raise InputError(f"two of the names {list(feeds)} stand for one input")
    return renamed


def _is_optional(port: Port) -> bool:
    return port.containers[:1] == (Container.optional,)


def check_shapes(tensors: Mapping[str, Any], ports: Sequence[Port]) -> None:
    for port in ports:
        if port.containers or port.name not in tensors:
            continue
        shape = list(tensors[port.name].shape)
        if not fits(shape, port):
            expected = ", ".join("?" if size is None else str(size) for size in port.shape or ())
            raise InputError(f"input {port.name!r} has shape {shape}, expected [{expected}]")


def _tensor(fed: Any, port: Port, device: Device, *, keep_strides: bool = False) -> Any:
    if isinstance(fed, _ARRAYS):
        tensor = np.asarray(fed, order=None if keep_strides else "C")
        if tensor.dtype.kind in "OSTU" and port.dtype == object:
            return _strings(tensor, port)
        dtype = tensor.dtype
    elif hasattr(fed, "__dlpack__"):
        tensor, dtype = device.adopt(fed, keep_strides=keep_strides)
    else:
        raise InputError(f"input {port.name!r} is a {type(fed).__name__}, expected an array")
    if dtype != port.dtype:
        raise InputError(f"input {port.name!r} has dtype {dtype}, expected {port.dtype}")
    return tensor


def _strings(fed: Array, port: Port) -> Array:
    items = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in fed.flat]
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"input {port.name!r} holds something other than strings")
    return np.array([*map(str, items)], object).reshape(fed.shape)


def _contents(fed: Any, port: Port, device: Device) -> Any:
    """Return a sequence, an optional or a map, with its tensors on the host."""
    if not port.containers:
        tensor = _tensor(fed, port, device)
        return tensor if isinstance(tensor, np.ndarray) else device.download(tensor)
    kind, inner = port.containers[0], replace(port, containers=port.containers[1:])
    if kind is Container.optional:
        return None if fed is None else _contents(fed, inner, device)
    if kind is Container.sequence:
        if isinstance(fed, list | tuple):
            return [_contents(item, inner, device) for item in fed]
        raise InputError(f"input {port.name!r} is a {type(fed).__name__}, expected a list")
    key = str if kind is Container.string_map else Integral
    value = str if port.dtype == object else Real
    if isinstance(fed, Mapping) and all(
        isinstance(k, key) and isinstance(v, value) for k, v in fed.items()
    ):
        return dict(fed)
    expected = f"a dict from {key.__name__} to {value.__name__}"
    raise InputError(f"input {port.name!r} is a {type(fed).__name__}, expected {expected}")


def _wrong_names(given: list[str], expected: list[str]) -> str:
    faults = [f"unknown input {name!r}" for name in given if name not in expected]
    faults += [f"missing input {name!r}" for name in expected if name not in given]
    return f"{', '.join(faults)}; the model takes {expected}"
