"""A complex tensor as a pair of real ones."""

from __future__ import annotations

from dataclasses import dataclass

from planish.ops.builder import Tensor
from planish.ops.core import views


@dataclass(frozen=True)
class Pair:
    real: Tensor
    imaginary: Tensor

    @staticmethod
    def from_last_axis(x: Tensor) -> Pair:
        """Memory holds the two parts of each element side by side."""
        return Pair(*(views.squeeze(part, [-1]) for part in views.split(x, -1, [1, 1])))

    def along_last_axis(self) -> Tensor:
        return views.concat([views.unsqueeze(part, [-1]) for part in self.parts], -1)

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        return self.real, self.imaginary
