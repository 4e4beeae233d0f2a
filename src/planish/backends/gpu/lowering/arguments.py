"""Kernels that differ only in their scales and zero points are compiled once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from planish.backends.gpu.lowering.slices import SlicedLaunch
from planish.backends.gpu.terms import Argument, is_moderate, is_small
from planish.backends.kernel import Kernel
from planish.ir.dtypes import DType
from planish.ir.expr import Const, Expr
from planish.ir.terms import rewrite, walk


def with_arguments(launches: Sequence[SlicedLaunch], *, prepares: bool) -> list[SlicedLaunch]:
    """Pass in the constants in which otherwise equal kernels differ.

    Those of a model that is not quantised stay literals, of which schedules make more.
    """
    families: dict[Kernel, dict[int, list[Const]]] = defaultdict(dict)
    for place, launch in enumerate(launches):
        if prepares or any(1 < value.dtype.bits <= 8 for value in launch.values):
            constants = [term for term in walk(launch.kernel.body) if _may_vary(term)]
            blanks = {x: _argument(number, x) for number, x in enumerate(constants)}
            families[_replaced(launch.kernel, blanks)][place] = constants
    result = list(launches)
    for family in families.values():
        varying = [n for n, xs in enumerate(zip(*family.values(), strict=True)) if len({*xs}) > 1]
        for place, constants in family.items():
            passed = {constants[n]: _argument(n, constants[n]) for n in varying}
            bits = {new.symbol: old.array.view(np.int32).item() for old, new in passed.items()}
            kernel = _replaced(launches[place].kernel, passed)
            result[place] = replace(launches[place], kernel=kernel, arguments=bits)
    return result


def _argument(number: int, constant: Const) -> Argument:
    return Argument(number, constant.dtype, is_small(constant))


def _may_vary(term: object) -> bool:
    return isinstance(term, Const) and (term.dtype is DType.int32 or is_moderate(term))


def _replaced(kernel: Kernel, new: Mapping[Const, Expr]) -> Kernel:
    return replace(kernel, body=rewrite(kernel.body, lambda term, _: new.get(term)))
