"""Holds a model as plain data: the nodes that must run, in running order."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from planish.executable.signature import Port
from planish.frontends.scheduling import in_order

LASTING = "LastingVariable"
"""The operator of a variable that one call leaves to the next. It starts as its `value`."""


class Use(NamedTuple):
    """One output of a node, or a parameter."""

    label: str
    output: int = 0


@dataclass(frozen=True, eq=False)
class Node:
    label: str
    operator: str
    inputs: Sequence[Use] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, strings, None, lists of those, and arrays."""
    calls: Sequence[str] = ()
    """The functions that its attributes name."""
    guards: Sequence[Use] = ()
    """Tensors that it does not read, but which tell whether its branch is taken."""

    @property
    def uses(self) -> list[Use]:
        return [*self.inputs, *self.guards]


@dataclass(frozen=True, eq=False)
class Function:
    parameters: Sequence[str]
    nodes: Sequence[Node]
    results: Sequence[Use]


@dataclass(frozen=True, eq=False)
class Model:
    """`main` has a parameter for each input, and then for each that is overridable.

    An overridable one is also a node, which gives its value when it is not fed.
    """

    inputs: Sequence[Port]
    overridable: Sequence[Port]
    outputs: Sequence[str]
    main: Function
    functions: Mapping[str, Function]


def needed_nodes(
    results: Sequence[Use], given: Container[str], define: Callable[[str], Node]
) -> list[Node]:
    """Return what the results need, in order. `define` is asked for no other node."""
    nodes: dict[str, Node] = {}
    pending = [use.label for use in results]
    while pending:
        label = pending.pop()
        if label not in nodes and label not in given:
            nodes[label] = define(label)
            pending += [use.label for use in nodes[label].uses]
    needs = {
        node: [nodes[use.label] for use in node.uses if use.label in nodes]
        for node in nodes.values()
    }
    return in_order([nodes[use.label] for use in results if use.label in nodes], needs)
