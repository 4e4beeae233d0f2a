"""float32 matmuls on tensor cores: three TF32 matmuls that are together as accurate as FMAs.

Each operand is scaled up, so that no part of it is subnormal, and split into a high and a low TF32
part. Infinities, NaN and products over 2^81 give a sum that is not finite, and FMAs redo it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from functools import partial

from planish.backends.gpu.codegen.writer import Block, Tile, Writer
from planish.executable.gpu.target import Target
from planish.ir import dims
from planish.ir.dtypes import DType
from planish.ir.reductions import Dot, Tf32Dot

_SCALE = 2.0**23
_SHORTEST_COMPENSATED = 64
"""In a shorter sum, FMAs round less than the split does."""
_LARGEST = 3.4028234663852886e38


class Method(enum.Enum):
    """How float32 operands are multiplied."""

    fma = enum.auto()
    compensated = enum.auto()
    tf32 = enum.auto()


def method_for(dot: Dot, target: Target) -> Method:
    if dot.precision is not DType.float32:
        return Method.fma
    if isinstance(dot, Tf32Dot) and target.has_tf32:
        return Method.tf32
    is_short = dims.at_most(dot.extent + 1, _SHORTEST_COMPENSATED)
    return Method.compensated if target.has_fast_tf32 and not is_short else Method.fma


def uses_fmas(dot: Dot, target: Target) -> bool:
    is_plain = dot.precision.bits > 16 and method_for(dot, target) is Method.fma
    return is_plain or not target.has_tensor_cores


def without_fallback(method: Method) -> Method:
    return Method.fma if method is Method.compensated else method


def compensated(writer: Writer, left: Tile, right: Tile, total: Tile | None) -> Tile:
    """Tensor cores truncate their sums, so each step starts from zero, with its smallest terms."""
    (a, a_low), (b, b_low) = _parts(writer, left), _parts(writer, right)
    shape, part = (left.shape[0], right.shape[1]), None
    for pair in (a_low, b), (a, b_low), (a, b):
        part = writer.let('tl.dot({}, {}, {}, input_precision="tf32")', *pair, part, shape=shape)
    if total is None:
        return writer.let("{} * {!r}", part, _SCALE**-2)
    unit = writer.let("tl.full({}, {!r}, tl.float32)", shape, _SCALE**-2, shape=shape)
    return writer.let("tl.fma({}, {}, {})", part, unit, total)


def _parts(writer: Writer, x: Tile) -> tuple[Tile, Tile]:
    scaled = writer.let("{} * {!r}", x, _SCALE)
    rounding = "(({}.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)"
    high = writer.let(rounding, scaled)
    return high, writer.let("{} - {}", scaled, high)


def nan_if_infinite(writer: Writer, x: Tile) -> Tile:
    return writer.let("tl.fma({0}, tl.full({1}, 0, tl.float32), {0})", x, x.shape)


def with_fallback(
    writer: Writer, block: Block, method: Method, sums: Callable[[Method, Block], list[Tile]]
) -> list[Tile]:
    """Return the variables that `sums` makes in a block, redone with FMAs where that is needed."""
    results = sums(method, block)
    if method is Method.compensated:
        redo_unless_finite(writer, block, results, partial(sums, Method.fma))
    return results


def redo_unless_finite(
    writer: Writer, block: Block, results: list[Tile], again: Callable[[Block], list[Tile]]
) -> None:
    """Finite elements stay, so that no row's result depends on what another row holds."""
    finite = [writer.variable(block, f"tl.abs({x}) <= {_LARGEST!r}", x.shape) for x in results]
    failures = " + ".join(f"lanes.highest(tl.where({x}, 0, 1))" for x in finite)
    with block.nested("if {} > 0", failures) as branch:
        for result, is_finite, exact in zip(results, finite, again(branch), strict=True):
            branch.do("{0} = tl.where({1}, {0}, {2})", result, is_finite, exact)
