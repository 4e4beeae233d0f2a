"""What a graph takes for granted about the call that runs it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from planish.ir.dims import Symbol
from planish.ir.dtypes import Array
from planish.ir.expr import Expr
from planish.ir.requirements import holds


class NeedsExampleError(Exception):
    """The graph's structure depends on the inputs, so it cannot be built before the first call."""


@dataclass
class Guards:
    """A call for which one fails needs another graph of the same model."""

    conditions: dict[Expr, bool] = field(default_factory=dict)
    """Conditions on the inputs' sizes, and which way each was taken."""
    fed: dict[str, Array] = field(default_factory=dict)
    """Inputs whose values decided structure."""
    weights: frozenset[str] = frozenset()
    """The names of the weights whose values did."""

    def assume_fed(self, name: str, tensor: Any) -> Array:
        return self.fed.setdefault(name, _on_host(tensor).copy())

    def hold_for_sizes(self, sizes: Mapping[Symbol, int]) -> bool:
        return all(holds(condition, sizes) == way for condition, way in self.conditions.items())

    def hold_for_values(self, feeds: Mapping[str, Any]) -> bool:
        return values_key(self.fed, feeds) == values_key(self.fed, self.fed)


class TrialExample(dict[str, Any]):
    """An example that learns which sizes would be built as it is, even if building fails."""

    def __init__(self, example: Mapping[str, Any]) -> None:
        super().__init__(example)
        self.guards = Guards()
        self.required: dict[Expr, int] = {}
        """For each requirement's condition, how many guards came before it."""

    def premises(self, required: Expr) -> dict[Expr, bool]:
        """Return guards under which the model requires this."""
        return dict([*self.guards.conditions.items()][: self.required.get(required)])


def values_key(names: Iterable[str], feeds: Mapping[str, Any]) -> tuple[object, ...]:
    """Return something hashable that is equal only for equal values of these inputs."""
    found = [_on_host(feeds[name]) for name in names if name in feeds]
    return tuple([(x.shape, x.tobytes()) for x in found])


def _on_host(tensor: Any) -> Array:
    return tensor if isinstance(tensor, np.ndarray) else np.from_dlpack(tensor, device="cpu")
