"""A model as a front end hands it over: its ports, and a way to build its graph."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeGuard, runtime_checkable

import numpy as np

from planish.errors import InputError, ModelError
from planish.executable.guards import Guards
from planish.ir.dtypes import Array, Container
from planish.ir.graph import Graph

Feeds = Mapping[str, Any]
"""The inputs of a call, by name."""


@dataclass(frozen=True)
class Port:
    """An input or an output of a program. Users see it, so its members are public.

    A dimension is a size, a name, or None if nothing is known of it; `shape` is None if even the
    rank is unknown. With `containers`, outermost first, both describe the tensors inside.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None
    containers: tuple[Container, ...] = ()
    _alias: str | None = field(default=None, repr=False, compare=False)
    """Another name by which an input may be given."""


def fits(shape: Sequence[int], port: Port) -> bool:
    """Tell whether a tensor of this shape has the port's rank and fixed sizes."""
    if port.shape is None:
        return True
    pairs = zip(port.shape, shape, strict=False)
    fixed = all(size == actual for size, actual in pairs if isinstance(size, int))
    return fixed and len(shape) == len(port.shape)


def is_named(size: int | str | None) -> TypeGuard[str]:
    """Exporters call any dimension "?", so those that are called so need not be equal."""
    return isinstance(size, str) and size != "?"


def own_name(name: str, ports: Sequence[Port]) -> str:
    """Return the name of the port that has this alias; any other name stays as it is."""
    return next((port.name for port in ports if port._alias == name), name)


def listed_names(given: object, what: str) -> list[str]:
    """Return an argument that should name some ports as a list."""
    if isinstance(given, str):
        raise InputError(f"{what} must be a list of names, such as [{given!r}]")
    if isinstance(given, Iterable) and getattr(given, "shape", None) != ():
        names = list(given)
        if all(isinstance(name, str) for name in names):
            return names
    raise InputError(f"{what} must be a list of names, not {reprlib.repr(given)}")


class Source(Protocol):
    """A model that has been read and found to be supported."""

    @property
    def inputs(self) -> tuple[Port, ...]: ...

    @property
    def overridable(self) -> tuple[Port, ...]:
        """Weights that a call may feed. A graph has as inputs those that its example feeds."""

    @property
    def outputs(self) -> tuple[Port, ...]: ...

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        """Return a graph that suits these inputs, or with none the likeliest.

        Its inputs are named after the ports. Raises NeedsExampleError if there is no likeliest.
        """


def variables_in(source: Source) -> Mapping[str, Array]:
    """Return the first values of what a model carries from call to call: its `variables`, if any.

    A graph takes them after its other inputs, and gives their new values after its outputs. One
    that is built for an example which lacks them is that of a first call, and has neither.
    """
    return getattr(source, "variables", {})


def variable_ports(source: Source, example: Feeds | None) -> list[Port]:
    """Return those that a graph for this example takes."""
    variables = variables_in(source).items()
    return [Port(k, x.dtype, x.shape) for k, x in variables if example is None or k in example]


def refuse_variables(source: Source, purpose: str) -> None:
    for name in variables_in(source):
        raise ModelError(
            f"the model carries the {name} from one call to the next, so it cannot {purpose}; "
            "export it with that state as an input and an output"
        )


@runtime_checkable
class FileBacked(Protocol):
    """A source whose weights may be views of its files."""

    def check_unchanged(self) -> None:
        """Raise ModelError if anything has written into them since they were opened."""


@runtime_checkable
class Cacheable(Protocol):
    """A source whose Executable a later process may take from the cache."""

    @property
    def weights(self) -> Mapping[str, Array]:
        """By the names that its graph gives them."""

    def cache_key(self) -> str | None:
        """Return a digest of all that decides its graph, but for the values of `weights`."""


@runtime_checkable
class Describable(Protocol):
    """A source that can go into a saved file."""

    def describe(self) -> tuple[str, Any]:
        """Return its front end's name, and the model as JSON's kinds of data and arrays."""
