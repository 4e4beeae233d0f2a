"""Maps each operator to the function that decodes it.

A decoder takes the node's inputs by position and its attributes by keyword, with the framework's
defaults. One that declares the keyword `scope` gets an `importer.Scope`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from planish.frontends.decoders import Decoder

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Registry:
    framework: str
    joins: Sequence[str] = ()
    """Operators that are given only the inputs whose branches are taken."""
    decoders: dict[str, Decoder] = field(default_factory=dict)
    output_names: dict[str, Sequence[str]] = field(default_factory=dict)
    """What the framework calls the outputs of an operator that has several."""

    def operator(self, *names: str, outputs: Sequence[str] = ()) -> Callable[[F], F]:
        def register(function: F) -> F:
            self.decoders.update(dict.fromkeys(names, Decoder(function)))
            self.output_names.update(dict.fromkeys(names if outputs else (), outputs))
            return function

        return register

    def family(self, variants: Mapping[str, object]) -> Callable[[F], F]:
        """Register a decoder whose first argument tells its operators apart."""

        def register(function: F) -> F:
            for name, variant in variants.items():
                self.decoders[name] = Decoder(partial(function, variant))
            return function

        return register

    def takes(self, operator: str, attribute: str) -> bool:
        decoder = self.decoders.get(operator)
        return decoder is not None and attribute in decoder.signature.parameters
