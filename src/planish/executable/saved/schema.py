"""The parts of the lasting schema that all front ends share.

Every name in a file is spelled out here or in a front end's `saved.py`, so that renaming something
in Python cannot change the format. What a model names is stored as pairs, never as JSON's keys.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from planish.errors import ModelError
from planish.executable.signature import Port
from planish.ir.dtypes import Container, DType
from planish.numerics.precision import PRECISIONS, Precision

T = TypeVar("T")

Document = dict[str, Any]
StoreOwn = Callable[[Any], Document | None]
"""Stores the kinds of attribute that only one front end has, as `{kind: content}`."""
RestoreOwn = Mapping[str, Callable[[Any], Any]]
"""For each such kind, what makes an attribute of its content."""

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


def _known(table: Mapping[str, T], name: str, what: str) -> T:
    if name not in table:
        raise too_new(f"{what} {name!r}")
    return table[name]


def dtype_named(name: str) -> np.dtype[Any]:
    return _known(_DTYPES, name, "the element type").numpy


def store_port(port: Port) -> Document:
    return {
        "name": port.name,
        "dtype": None if port.dtype is None else port.dtype.name,
        "shape": port.shape,
        "containers": [_CONTAINER_NAMES[container] for container in port.containers],
        "alias": port._alias,
    }


def restore_port(port: Document) -> Port:
    return Port(
        port["name"],
        None if port["dtype"] is None else dtype_named(port["dtype"]),
        None if port["shape"] is None else tuple(port["shape"]),
        tuple(_known(_CONTAINERS, name, "the container") for name in port["containers"]),
        port.get("alias"),
    )


def store_ports(ports: Sequence[Port]) -> list[Document]:
    return [*map(store_port, ports)]


def restore_ports(ports: Sequence[Document]) -> tuple[Port, ...]:
    return tuple(map(restore_port, ports))


def store_precision(precision: Precision | None) -> Document | None:
    if precision is None:
        return None
    return {"dtype": precision.name, "wide": sorted(precision.wide)}


def restore_precision(stored: Document | None, activations: bool) -> Precision | None:
    if stored is None:
        return None
    if stored["dtype"] not in PRECISIONS:
        raise too_new(f"the precision {stored['dtype']!r}")
    return Precision.named(stored["dtype"], activations).keeping_wide(stored["wide"])


def store_attribute(value: Any, own: StoreOwn) -> Any:
    if isinstance(value, list | tuple):
        return [store_attribute(item, own) for item in value]
    return {"float": repr(float(value))} if isinstance(value, float) else own(value) or value


def restore_attribute(stored: Any, own: RestoreOwn) -> Any:
    if isinstance(stored, list):
        return [restore_attribute(item, own) for item in stored]
    if not isinstance(stored, dict):
        return stored
    [(kind, content)] = stored.items()
    return _known({"float": float, **own}, kind, "an attribute of the kind")(content)


def store_attributes(attributes: Mapping[str, Any], own: StoreOwn = lambda _: None) -> list[Any]:
    return [(name, store_attribute(value, own)) for name, value in attributes.items()]


def restore_attributes(stored: Sequence[Any], own: RestoreOwn | None = None) -> dict[str, Any]:
    return {name: restore_attribute(value, own or {}) for name, value in stored}
