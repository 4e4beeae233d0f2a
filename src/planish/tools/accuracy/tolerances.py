"""Chooses the tolerance for each output.

It depends on the coarsest arithmetic on the way to an output, not on the output's own type:
many float16 models end in a Cast to float32.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from planish.ir.dtypes import Array, DType
from planish.ir.expr import Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import anchor_of
from planish.numerics.quantized_weights import RoundableDot

_RELATIVE = {
    "exact": 0.0,
    "float64": 1e-9,
    "float32": 1e-4,
    "float16": 1e-2,
    "bfloat16": 8e-2,
    "quantised": 1e-1,
}
_MASKS_BELOW = -9000


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * |expected|`. What is None suits the `arithmetic`."""

    rtol: float | None = None
    atol: float | None = None
    arithmetic: str = "exact"

    def bounds(self, expected: Array) -> tuple[float, float]:
        """Return rtol and atol. Sums cancel, so a small element has the error of a large one."""
        rtol = _RELATIVE[self.arithmetic] if self.rtol is None else self.rtol
        return rtol, rtol * _magnitude(expected) if self.atol is None else self.atol


def _magnitude(array: Array) -> float:
    """Return the largest finite magnitude, but for a mask's fill, which would hide any error."""
    finite = array[np.isfinite(array)]
    if (least := finite.min(initial=0)) < _MASKS_BELOW:
        finite = finite[finite > least * 0.99]
    return float(np.abs(finite).max(initial=0))


def tolerances_for(
    graph: Graph, asked: Tolerance, narrow: DType | None = None, *, inner: bool = False
) -> list[Tolerance]:
    """Return one for each output. Integers are exact, but for the codes `inner` to a model.

    `narrow` is the type that the operands of float32 matmuls may be rounded to.
    """
    coarsest = dict.fromkeys(graph.inputs, "exact")
    _spread(graph, coarsest, narrow)

    def arithmetic(value: Value) -> str:
        found = _coarser(coarsest.get(value, "exact"), _own(value.dtype))
        is_code = inner and found == "quantised" and 1 < value.dtype.bits <= 32
        return found if value.dtype.is_float or is_code else "exact"

    return [replace(asked, arithmetic=arithmetic(value)) for value in graph.outputs]


def _spread(graph: Graph, coarsest: dict[Value, str], narrow: DType | None) -> None:
    """Add each value that depends on an input. Work on weights alone is as good as exact."""
    for node in graph.nodes:
        sources = list(node.inputs)
        for inner in node.graphs:
            coarsest |= dict.fromkeys(inner.inputs, "exact")
            _spread(inner, coarsest, narrow)
            sources += inner.outputs
        if before := [coarsest[value] for value in sources if value in coarsest]:
            anchor = anchor_of(node.body) if isinstance(node, Map) else None
            if narrow and anchor is not None and anchor.precision is DType.float32:
                before.append(_own(narrow))
            if isinstance(anchor, RoundableDot):
                before.append("quantised")
            for value in node.outputs:
                coarsest[value] = _coarser(*before, _rounding(node, value))


def _rounding(node: Node, value: Value) -> str:
    """A tiny difference before rounding to 8 bits can be a whole step after it."""
    is_code = value.dtype.bits <= 8 and value.dtype is not DType.bool
    from_floats = any(source.dtype.is_float for source in node.inputs)
    return "quantised" if is_code and from_floats else _own(value.dtype)


def _own(dtype: DType) -> str:
    return dtype.name if dtype.name in _RELATIVE else "exact"


def _coarser(*kinds: str) -> str:
    return max(kinds, key=_RELATIVE.__getitem__)
