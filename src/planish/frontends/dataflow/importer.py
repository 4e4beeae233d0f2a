"""Walks a function's nodes and hands each to its decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from planish.errors import ModelError
from planish.frontends.dataflow.model import Function, Node, Use
from planish.frontends.dataflow.registry import Registry
from planish.frontends.decoders import building, check_arguments
from planish.frontends.limits import MOST_NESTING, TOO_DEEP, check_size
from planish.frontends.varying_ranks import copies_after, rank_varies
from planish.ops.builder import Builder, Tensor
from planish.ops.core import control

Outputs = dict[str, Sequence[Tensor | None] | None]
"""Of each node so far; None for a node on a branch that is not taken."""


class Variable(Tensor):
    """The handle of a tensor that nodes replace, in the order in which they are built."""

    def __init__(self, initial: Tensor) -> None:
        super().__init__(initial.graph, initial.value)
        self.current = initial


@dataclass(frozen=True)
class Scope:
    graph: Builder
    registry: Registry
    functions: Mapping[str, Function]
    prefix: str = ""
    """The labels of the nodes that called the functions around this scope."""
    depth: int = 0
    copies: int = 1
    """How many times these nodes are built, for tensors whose rank varies."""

    def call(self, name: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        function = self.functions[name]
        if len(inputs) != len(function.parameters):
            count = len(function.parameters)
            raise ModelError(f"function {name!r} takes {count} inputs, not {len(inputs)}")
        if self.depth >= MOST_NESTING:
            raise ModelError(TOO_DEEP)
        inner = replace(self, prefix=f"{self.graph.origin}/", depth=self.depth + 1)
        return inner.build(function, dict(zip(function.parameters, inputs, strict=True)))

    def build(self, function: Function, given: Mapping[str, Tensor]) -> list[Tensor]:
        """A decoder gives None for a branch that is not taken; nothing on that branch is built."""
        return self._finish(function, {label: [x] for label, x in given.items()})

    def _finish(self, function: Function, outputs: Outputs) -> list[Tensor]:
        """Build the nodes that have no outputs yet."""

        def tensor(use: Use) -> Tensor | None:
            if (made := outputs.get(use.label, ())) is None:
                return None
            if not 0 <= use.output < len(made):
                raise ModelError(f"output {use.output} of {use.label!r} is used, but is not there")
            return made[use.output]

        for node in function.nodes:
            if node.label in outputs:
                continue
            inputs = [x for x in map(tensor, node.inputs) if x is not None]
            if varying := next(filter(rank_varies, inputs), None):
                return self._fork(function, outputs, varying)
            needed = 1 if node.operator in self.registry.joins else len(node.inputs)
            is_taken = len(inputs) >= needed and all(map(tensor, node.guards))
            outputs[node.label] = self._add(node, inputs) if is_taken else None
        results = [x for x in map(tensor, function.results) if x is not None]
        if len(results) < len(function.results):
            raise ModelError("an output is on a branch that is not taken")
        return results

    def _fork(self, function: Function, outputs: Outputs, x: Tensor) -> list[Tensor]:
        if any(isinstance(each, Variable) for made in outputs.values() for each in made or ()):
            raise ModelError("a variable cannot change beside a tensor whose rank varies")
        scope = replace(self, copies=copies_after(x, self.copies))

        def rest(ranked: Tensor) -> list[Tensor]:
            so_far: Outputs = {
                label: made and [ranked if each is x else each for each in made]
                for label, made in outputs.items()
            }
            return scope._finish(function, so_far)

        return control.for_each_rank(x, rest)

    def _add(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        decoder, attributes = self.registry.decoders[node.operator], dict(node.attributes)
        if self.registry.takes(node.operator, "scope"):
            attributes["scope"] = self
        with building(self.graph, self.prefix, node.label, node.operator, inputs):
            check_arguments(decoder, inputs, attributes)
            results: Sequence[Tensor | None] = decoder.decode(inputs, attributes)
            for number, x in enumerate(results):
                if x is not None:
                    check_size(x.shape)
                    x.value.name = x.value.name or self.graph.origin + f":{number}" * bool(number)
        return results
