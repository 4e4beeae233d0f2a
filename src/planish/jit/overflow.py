"""Finds in one run all the values that overflow float16, where a real run shows only the first.

After one overflow, later layers see infinities and NaN, which are not their doing and hide their
own overflows. So the call is tried in bfloat16, which is as small and has float32's range.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from planish.errors import PlanishError
from planish.ir.dims import Symbol
from planish.ir.dtypes import DType
from planish.ir.expr import Value
from planish.ir.interpreter import sizes_of
from planish.numerics.precision import NarrowingOverflowError, Precision
from planish.runtime.device import Runner
from planish.runtime.variant import Variant

_NEAR_OVERFLOW = 2.0**15
"""Half of float16's range: a value that comes so near is likely to overflow on another call."""


def for_survey(precision: Precision) -> Precision:
    return replace(precision, dtype=DType.bfloat16, limit=_NEAR_OVERFLOW)


def survey(variant: Variant, inputs: Sequence[Any]) -> set[str]:
    """Run a variant that was compiled `for_survey` to its end; return all that it flags."""
    names: set[str] = set()
    noting = copy.copy(variant)
    noting.runners = {node: _Noting(runner, names) for node, runner in variant.runners.items()}
    with contextlib.suppress(PlanishError):  # If it is no effect of rounding, the redo has it too.
        noting.run(inputs, sizes_of(variant.graph.inputs, inputs))
    return names


@dataclass(frozen=True)
class _Noting:
    runner: Runner
    names: set[str]

    def __call__(self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]) -> Sequence[Any]:
        try:
            return self.runner(tensors, sizes)
        except NarrowingOverflowError as overflow:
            self.names.update(overflow.names)
            return overflow.results

    def time_nodes(
        self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int]
    ) -> Sequence[float]:
        return self.runner.time_nodes(tensors, sizes)
