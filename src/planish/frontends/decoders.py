"""Decoders: functions from a node's inputs and attributes, checked against their signatures."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from planish.errors import ModelError
from planish.ir.forms import Boxed
from planish.ops.builder import Builder, Tensor

_ADMITTED = {
    "bool": {"int", "bool"},
    "int": {"int"},
    "float": {"int", "float"},
    "str": {"str"},
    "Array": {"ndarray"},
    "Subgraph": {"Subgraph"},
    "Port": {"Port"},
    "None": {"NoneType"},
}
"""For each annotation that is checked, the types of the attributes that it admits."""


_MISUSE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""A decoder may raise these on invalid ranks, types or lengths."""


@dataclass(frozen=True)
class Decoder:
    function: Callable[..., Any]
    takes_strings: bool = False
    takes_boxes: bool = False
    """Sequences, optionals and maps."""

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def decode(
        self, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> list[Tensor]:
        results = self.function(*inputs, **attributes)
        return [results] if isinstance(results, Tensor) else list(results)


@contextmanager
def building(
    graph: Builder, prefix: str, label: str, operator: str, inputs: Iterable[Tensor | None]
) -> Iterator[None]:
    """Make a node the origin of what is built, and name it in errors."""
    outer, graph.origin = graph.origin, prefix + label
    try:
        yield
    except ModelError as error:
        raise ModelError(f"node {label!r} ({operator}): {error}") from error.__cause__
    except _MISUSE as error:
        types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in inputs if x is not None)
        raise ModelError(
            f"node {label!r} ({operator}): cannot be built from ({types}) "
            f"and its attributes: {type(error).__name__}: {error}"
        ) from error
    finally:
        graph.origin = outer


@dataclass(frozen=True)
class _Rules:
    inputs: Sequence[inspect.Parameter]
    most_inputs: int | None
    attributes: Mapping[str, inspect.Parameter]
    any_attributes: bool


@cache
def _rules(decoder: Decoder) -> _Rules:
    parameters = decoder.signature.parameters.values()
    kinds = {p.kind for p in parameters}
    inputs = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return _Rules(
        inputs,
        None if inspect.Parameter.VAR_POSITIONAL in kinds else len(inputs),
        {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)},
        inspect.Parameter.VAR_KEYWORD in kinds,
    )


def check_arguments(decoder: Decoder, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
    rules = _rules(decoder)
    if rules.most_inputs is not None and len(inputs) > rules.most_inputs:
        raise ModelError(f"it takes at most {rules.most_inputs} inputs, not {len(inputs)}")
    for number, parameter in enumerate(rules.inputs):
        omitted = number >= len(inputs) and parameter.name not in attributes
        blank = number < len(inputs) and inputs[number] is None
        if (omitted and parameter.default is parameter.empty) or (
            blank and parameter.annotation == "Tensor"
        ):
            raise ModelError(f"input {number} ({parameter.name}) is missing")
    for number, x in enumerate(inputs):
        if x is not None and isinstance(x.value, Boxed) and not decoder.takes_boxes:
            raise ModelError(f"input {number} is a {x.value.form}, not a tensor")
    for name, value in attributes.items():
        if name in rules.attributes:
            _check_type(rules.attributes[name], value)
        elif not rules.any_attributes:
            raise ModelError(f"attribute {name!r} is not supported")
    for name, parameter in rules.attributes.items():
        needed = parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty
        if needed and name not in attributes:
            raise ModelError(f"attribute {name!r} is missing")


def _check_type(parameter: inspect.Parameter, value: Any) -> None:
    admitted = _admitted(str(parameter.annotation))
    kind = type(value).__name__
    if isinstance(value, list):
        kind = f"list of {type(value[0]).__name__}" if value else "list"
    if admitted is not None and kind not in admitted:
        wanted = str(parameter.annotation).removesuffix(" | None")
        raise ModelError(f"attribute {parameter.name!r} must be of type {wanted}, not {kind}")


@cache
def _admitted(annotation: str) -> frozenset[str] | None:
    """Return None for an annotation that says nothing that can be checked."""
    admitted: set[str] = set()
    for choice in annotation.split(" | "):
        listed = re.fullmatch(r"(?:Sequence|list)\[(\w+)\]", choice)
        kinds = _ADMITTED.get(listed[1] if listed else choice)
        if kinds is None:
            return None
        admitted |= {"list", *(f"list of {kind}" for kind in kinds)} if listed else kinds
    return frozenset(admitted)
