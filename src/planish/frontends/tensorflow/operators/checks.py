"""Checks that fail the run, whether or not an output depends on them."""

from __future__ import annotations

from planish.frontends.tensorflow.registry import operator
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import float_dtype
from planish.ops.core import control, reduction, special
from planish.ops.core.elementwise import pointwise


def require_all(flags: Tensor, message: str) -> None:
    flag = reduction.reduce(Op.min, flags, range(flags.rank), keep=False) if flags.rank else flags
    flags.graph.require(control.condition_of(flag), message.replace("{", "{{").replace("}", "}}"))


@operator("Assert")
def assert_(flag: Tensor, *, message: str = "") -> list[Tensor]:
    require_all(flag, f"assertion failed: {message}")
    return []


@operator("CheckNumerics", "CheckNumericsV2")
def check_numerics(x: Tensor, *, message: str = "") -> Tensor:
    float_dtype(x)
    is_finite = pointwise(special.is_finite, x, dtype=DType.bool)
    require_all(is_finite, f"{message}: a value is NaN or infinite")
    return x
