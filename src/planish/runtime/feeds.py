"""Checks a call's inputs against the model's ports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planish.backends.device import Device
from planish.errors import InputError
from planish.ir.signature import Port


def accept(feeds: Mapping[str, Any], ports: Sequence[Port], device: Device) -> dict[str, Any]:
    """Return the inputs, in the ports' order, as tensors that the device's code can read."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"inputs must be a dict from name to array, not {type(feeds).__name__}")
    if len(feeds) != len(ports) or not all(port.name in feeds for port in ports):
        raise InputError(_wrong_names(list(feeds), [port.name for port in ports]))
    return {port.name: _tensor(feeds[port.name], port, device) for port in ports}


def check_shapes(tensors: Mapping[str, Any], ports: Sequence[Port]) -> None:
    for port in ports:
        shape = list(tensors[port.name].shape)
        if not port.admits(shape):
            expected = ", ".join("?" if size is None else str(size) for size in port.shape or ())
            raise InputError(f"input {port.name!r} has shape {shape}, expected [{expected}]")


def _tensor(fed: Any, port: Port, device: Device) -> Any:
    if isinstance(fed, np.ndarray | np.generic):
        tensor = np.asarray(fed, order="C")
        dtype = tensor.dtype
    elif hasattr(fed, "__dlpack__"):
        tensor, dtype = device.adopt(fed)
    else:
        raise InputError(f"input {port.name!r} is a {type(fed).__name__}, expected an array")
    if dtype != port.dtype:
        raise InputError(f"input {port.name!r} has dtype {dtype}, expected {port.dtype}")
    return tensor


def _wrong_names(given: list[str], expected: list[str]) -> str:
    faults = [f"unknown input {name!r}" for name in given if name not in expected]
    faults += [f"missing input {name!r}" for name in expected if name not in given]
    return f"{', '.join(faults)}; the model takes {expected}"
