"""The parts of the lasting schema that all front ends share.

Every name in a file is spelled out here or in a front end's `saved.py`, so that renaming something
in Python cannot change the format. What a model names is stored as pairs, never as JSON's keys.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from planish.errors import ModelError
from planish.ir.dtypes import Container, DType
from planish.ir.precision import PRECISIONS, Precision
from planish.ir.signature import Port

Document = dict[str, Any]

_DTYPES = {dtype.numpy_name: dtype for dtype in DType}
_CONTAINERS = {
    "sequence": Container.sequence,
    "optional": Container.optional,
    "integer_map": Container.integer_map,
    "string_map": Container.string_map,
}
_CONTAINER_NAMES = {container: name for name, container in _CONTAINERS.items()}


def too_new(what: str) -> ModelError:
    return ModelError(f"the saved program has {what}, which needs a later release of planish")


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in _DTYPES:
        raise too_new(f"the element type {name!r}")
    return _DTYPES[name].numpy


def store_port(port: Port) -> Document:
    return {
        "name": port.name,
        "dtype": None if port.dtype is None else port.dtype.name,
        "shape": port.shape,
        "containers": [_CONTAINER_NAMES[container] for container in port.containers],
        "alias": port.alias,
    }


def restore_port(port: Document) -> Port:
    return Port(
        port["name"],
        None if port["dtype"] is None else dtype_named(port["dtype"]),
        None if port["shape"] is None else tuple(port["shape"]),
        tuple(_CONTAINERS[name] for name in port["containers"]),
        port.get("alias"),
    )


def store_ports(ports: Sequence[Port]) -> list[Document]:
    return [*map(store_port, ports)]


def restore_ports(ports: Sequence[Document]) -> tuple[Port, ...]:
    return tuple(map(restore_port, ports))


def store_precision(precision: Precision | None) -> Document | None:
    if precision is None:
        return None
    return {"dtype": precision.dtype.numpy_name, "wide": sorted(precision.wide)}


def restore_precision(stored: Document | None, activations: bool) -> Precision | None:
    if stored is None:
        return None
    if stored["dtype"] not in PRECISIONS:
        raise too_new(f"the precision {stored['dtype']!r}")
    return Precision.named(stored["dtype"], activations).keeping_wide(stored["wide"])


def store_attributes(
    attributes: Mapping[str, Any], own: Callable[[Any], Document | None] = lambda _: None
) -> list[Any]:
    """`own` stores the kinds of value that only this front end has, as `{kind: content}`."""

    def stored(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [*map(stored, x)]
        return {"float": repr(float(x))} if isinstance(x, float) else own(x) or x

    return [(name, stored(value)) for name, value in attributes.items()]


def restore_attributes(
    attributes: Sequence[Any], own: Mapping[str, Callable[[Any], Any]] | None = None
) -> dict[str, Any]:
    kinds = {"float": float, **(own or {})}

    def restored(x: Any) -> Any:
        if not isinstance(x, dict):
            return [*map(restored, x)] if isinstance(x, list) else x
        [(kind, content)] = x.items()
        if kind not in kinds:
            raise too_new(f"an attribute of the kind {kind!r}")
        return kinds[kind](content)

    return {name: restored(value) for name, value in attributes}
