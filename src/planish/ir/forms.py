"""The types of sequences, optionals and maps, and of tensors whose rank or shape varies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from planish.ir.dims import Dim
from planish.ir.dtypes import Container, DType
from planish.ir.expr import Value
from planish.ir.terms import variables_of

_ON_HOST = (np.ndarray, list, dict, type(None))


Pattern: TypeAlias = "tuple[Dim | None, ...]"
"""A shape in which a size that varies is None."""


@dataclass(frozen=True)
class Form:
    """A tensor, or the tensors inside `containers`, the outermost first."""

    dtype: DType
    shapes: tuple[Pattern, ...]
    """One for each rank that a tensor may have, the least first. An empty container has none."""
    containers: tuple[Container, ...] = ()

    @property
    def is_optional(self) -> bool:
        return self.containers[:1] == (Container.optional,)

    def inside(self, container: Container) -> Form:
        return replace(self, containers=(container, *self.containers))

    def opened(self) -> Form:
        """Return the form of what the outermost container holds."""
        return replace(self, containers=self.containers[1:])

    def with_shapes(self, shapes: Iterable[Pattern]) -> Form:
        """Return the narrowest form of this type that covers these shapes."""
        by_rank: dict[int, Pattern] = {}
        for shape in shapes:
            pairs = zip(shape, by_rank.get(len(shape), shape), strict=True)
            by_rank[len(shape)] = tuple(a if a == b else None for a, b in pairs)
        return replace(self, shapes=tuple(sorted(by_rank.values(), key=len)))

    def without(self, symbols: Set[Any]) -> Form:
        """Forget the sizes that depend on these symbols."""
        return self.with_shapes(
            tuple(size if symbols.isdisjoint(variables_of(size)) else None for size in shape)
            for shape in self.shapes
        )

    def join(self, other: Form) -> Form | None:
        """Return the narrowest form that covers both, or None if they are of different types."""
        if self.is_optional != other.is_optional:
            plain, optional = sorted((self, other), key=lambda form: form.is_optional)
            return optional.join(plain.inside(Container.optional))
        if (self.dtype, self.containers) != (other.dtype, other.containers):
            return None
        return self.with_shapes(self.shapes + other.shapes)

    def admits(self, content: Any) -> bool:
        """Tell whether every tensor in `content` has a right rank and the right fixed sizes."""
        return self.with_shapes([*self.shapes, *shapes_in(content)]) == self

    def __str__(self) -> str:
        shapes = " or ".join(str(list(shape)).replace("None", "?") for shape in self.shapes)
        return "".join(f"{kind} of " for kind in self.containers) + f"{self.dtype}{shapes}"


def tensor_form(dtype: DType, shape: Iterable[Dim | None]) -> Form:
    return Form(dtype, (tuple(shape),))


@dataclass(eq=False)
class Boxed(Value):
    """A sequence, an optional, a map, or a tensor whose rank varies. No kernel sees it.

    Its own shape is (). At run time it is a list, None or its content, a dict, or the tensor.
    """

    form: Form = field(kw_only=True)


def boxed(form: Form, name: str = "") -> Boxed:
    return Boxed(form.dtype, (), name, form=form)


def form_of(value: Value) -> Form:
    return value.form if isinstance(value, Boxed) else tensor_form(value.dtype, value.shape)


def is_on_host(content: Any) -> bool:
    """Containers always are, and so are the tensors in them."""
    return isinstance(content, _ON_HOST)


def shapes_in(content: Any) -> Iterator[Pattern]:
    if isinstance(content, list):
        for item in content:
            yield from shapes_in(item)
    elif content is not None and not isinstance(content, dict):
        yield content.shape
