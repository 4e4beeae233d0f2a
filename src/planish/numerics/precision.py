"""The `precision=` option: a 16-bit type for matmuls, and the values that have overflowed it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from planish.errors import ExecutionError, InputError
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr

NARROWING = "narrowing of "
"""Before a node's name, it makes the origin of the map that narrows that node's result."""

PRECISIONS = {"float16": DType.float16, "bfloat16": DType.bfloat16, "tf32": DType.float32}
"""The type in which each stores a matmul's operands."""


@dataclass(frozen=True)
class Precision:
    dtype: DType
    activations: bool
    """Whether activations are narrowed, and not weights alone. The device decides."""
    wide: frozenset[str] = frozenset()
    """The nodes and inputs whose values stay float32."""
    limit: float | None = None
    """The magnitude from which a value counts as an overflow, if less than the type's own."""
    saturates: bool = False
    """Whether a finite value past the largest is rounded down to it, so that nothing overflows.
    That suits bfloat16, whose largest is within a rounding of float32's."""

    @staticmethod
    def named(name: object, activations: bool) -> Precision:
        if not isinstance(name, str) or name not in PRECISIONS:
            listed = "None, 'float16', 'bfloat16' or 'tf32'"
            raise InputError(f"precision must be {listed}, not {name!r}")
        return Precision(PRECISIONS[name], activations)

    @property
    def name(self) -> str:
        return next(name for name, dtype in PRECISIONS.items() if dtype is self.dtype)

    @property
    def is_tf32(self) -> bool:
        return self.dtype is DType.float32

    def keeping_wide(self, names: Iterable[str]) -> Precision:
        return replace(self, wide=self.wide.union(names))


def saturated(x: Expr, dtype: DType) -> Expr:
    """Clip a finite value to the range of `dtype`, for a matmul. A subnormal one may become 0."""
    largest = float(dtype.info.max)
    return expr.select(abs(x) < math.inf, expr.clip(x, -largest, largest), x)


class NarrowingOverflowError(ExecutionError):
    """A segment ran to its end, but finite values became infinite, which spoilt its `results`."""

    def __init__(self, origins: Iterable[str], results: Sequence[Any]) -> None:
        """`origins` are those of the kernels that flagged it."""
        self.names = {x.removeprefix(NARROWING) for x in origins if x.startswith(NARROWING)}
        self.results = results
        super().__init__(f"16 bits cannot hold the results of {sorted(self.names)}")
