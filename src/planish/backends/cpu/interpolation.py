"""The points and coefficients of Winograd's transforms, for four outputs along one axis.

Inputs and taps are taken for polynomials, evaluated at some points, multiplied there, and
interpolated. These points keep the error near 1e-6 of a patch's largest sums, several times less
than the usual 0, 1, 2 and infinity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

OUTPUTS = 4
FILTER_SCALE = 2.0**32
"""Transformed filters are stored times this. Those of dead channels would be subnormal, and so lose
digits, and be a hundred times slower on Intel's processors."""


class Method(NamedTuple):
    taps: int
    pairs: tuple[float, ...]
    """The points are plus and minus each of these, after 0 if one is lacking, and then infinity."""

    @staticmethod
    def for_window(length: int) -> Method:
        """A long window is cut into groups of taps, each of which reads the next patch."""
        return Method(3, (0.625, 1.5)) if length == 3 else Method(OUTPUTS, (0.3125, 0.875, 2.0))

    @property
    def side(self) -> int:
        """How many inputs a patch has, and how many points."""
        return OUTPUTS + self.taps - 1

    @property
    def has_zero(self) -> bool:
        return self.side % 2 == 0

    def shares(self, tap: int) -> list[float]:
        """Return a tap's share in the filter's value at each point, scaled for interpolation."""
        finite = [0.0] * self.has_zero + [x for point in self.pairs for x in (point, -point)]
        shares = [p**tap / math.prod(p - q for q in finite if q != p) for p in finite]
        return [*shares, tap == self.taps - 1]


def vanishing_at(pairs: Sequence[float]) -> list[float]:
    """Return the polynomial in x² with these roots, from the highest power, whose factor is 1."""
    return [float(factor) for factor in np.poly([point**2 for point in pairs])]
