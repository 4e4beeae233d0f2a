"""Checks AMX once against plain arithmetic, since a hypervisor can offer it and get it wrong."""

from __future__ import annotations

from functools import cache

import numpy as np

from planish.backends.cpu.codegen import amx, objects
from planish.backends.cpu.codegen.llvm import I64, PTR, Module, constant
from planish.backends.cpu.tile import AMX_SIDE
from planish.executable.cpu.abi import KERNEL_NAME
from planish.executable.cpu.matmul_units import MatmulUnit, Shape
from planish.executable.cpu.target import Target
from planish.runtime.cpu.loader import load

_SIDE = 2 * AMX_SIDE


@cache
def checked(target: Target) -> Target:
    """Return the target, without AMX if that gives wrong sums on this machine."""
    units = (unit for unit in target.units if unit.shape is Shape.tile)
    if not target.runs_here or all(_is_exact(unit, target) for unit in units):
        return target
    return target.without(Shape.tile)


def _is_exact(unit: MatmulUnit, target: Target) -> bool:
    """Multiply small integers, whose sums FMAs give exactly, in any order."""
    rng = np.random.default_rng(0)
    left = rng.integers(0, 100, (_SIDE, AMX_SIDE, unit.group))
    right = rng.integers(-100, 100, (AMX_SIDE, _SIDE, unit.group))
    sums = np.zeros((_SIDE, _SIDE), np.float32 if unit.left.is_float else np.int32)
    arrays = left.astype(unit.left.numpy), right.astype(unit.right.numpy), sums
    image, offset = objects.compile_function(_source(unit), target)
    load(image).function(offset, 3)(*(x.ctypes.data for x in arrays))
    return np.array_equal(sums, np.einsum("rsg,scg->rc", left, right))


def _source(unit: MatmulUnit) -> str:
    module = Module()
    with module.function(KERNEL_NAME, PTR, PTR, PTR) as (b, arguments), amx.configured(b, unit):
        (left, right, sums), total, row_bytes = arguments, amx.Sums(b, unit), 4 * AMX_SIDE
        starts = left, b.offset(left, AMX_SIDE * row_bytes)
        total.zero(b)
        total.add(b, [(x, constant(row_bytes, I64)) for x in starts], right, constant(0, I64))
        total.store(b, sums)
    return str(module)
