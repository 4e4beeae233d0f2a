"""Subclasses of `Dot` that tell a schedule how the operands were packed. They compute the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from planish.backends.cpu.codegen.byte_dots import ByteUnit
from planish.backends.cpu.tile import Tile
from planish.ir.dims import Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.reductions import Dot


class PanelDot(Dot):
    """A `Dot` whose right operand is packed in panels as wide as `tile`."""

    def __init__(
        self, over: tuple[Index, ...], left: Expr, right: Expr, precision: DType, tile: Tile
    ) -> None:
        super().__init__(over, left, right, precision)
        self.tile = tile

    def rebind(self, over: Sequence[Index], children: Sequence[Any]) -> Expr:
        return PanelDot(tuple(over), children[0], children[1], self.precision, self.tile)


class WinogradDot(PanelDot):
    """A convolution for Winograd's method.

    It runs over the taps of one or two axes, and then the channels. The window slides along as many
    of the kernel's last rows, with `dilation` places from one tap to the next. `transformed` is
    where a panel of transformed filters starts, and `gains` is the sum of a channel's squared
    weights.
    """

    def __init__(
        self, over: tuple[Index, ...], left: Expr, right: Expr, transformed: Expr, gains: Expr,
        tile: Tile, dilation: int,
    ) -> None:  # fmt: skip
        super().__init__(over, left, right, DType.float32, tile)
        self.transformed, self.gains, self.dilation = transformed, gains, dilation
        self._bind(over, left, right, transformed, gains)

    def rebind(self, over: Sequence[Index], children: Sequence[Any]) -> Expr:
        left, right, transformed, gains = children
        return WinogradDot(tuple(over), left, right, transformed, gains, self.tile, self.dilation)


SPARSE_DEPTH = 64
"""How many steps of a `SparseDot` make a block: a word of bits."""


class SparseDot(PanelDot):
    """A `Dot` that leaves out the steps at which `left` equals `skipped`, which is 0 or NaN."""

    def __init__(
        self, over: tuple[Index, ...], left: Expr, right: Expr, skipped: Expr, tile: Tile
    ) -> None:
        super().__init__(over, left, right, DType.float32, tile)
        self.skipped = skipped
        self._bind(over, left, right, skipped)

    def rebind(self, over: Sequence[Index], children: Sequence[Any]) -> Expr:
        left, right, skipped = children
        return SparseDot(tuple(over), left, right, skipped, self.tile)


class FedDot(Dot):
    """A `Dot` whose right operand is one unpacked load, along the depth or the columns."""

    def __init__(
        self, over: tuple[Index, ...], left: Expr, right: Expr, precision: DType, tile: Tile,
        is_along_depth: bool,
    ) -> None:  # fmt: skip
        super().__init__(over, left, right, precision)
        self.tile, self.is_along_depth = tile, is_along_depth

    def rebind(self, over: Sequence[Index], children: Sequence[Any]) -> Expr:
        left, right = children
        return FedDot(tuple(over), left, right, self.precision, self.tile, self.is_along_depth)


class Packing(NamedTuple):
    run: int
    """The depth is whole runs of so many steps, and a run is whole words."""
    shares_scale: bool
    """Whether the right operand is a product whose second factor is the same throughout a run."""
    in_strips: bool
    """Whether all that differs from column to column is laid out in strips."""


class UnpackingDot(Dot):
    """A `Dot` whose right operand is dequantised from packed words."""

    def __init__(
        self, over: tuple[Index, ...], left: Expr, right: Expr, precision: DType, packing: Packing
    ) -> None:
        super().__init__(over, left, right, precision)
        self.packing = packing

    def rebind(self, over: Sequence[Index], children: Sequence[Any]) -> Expr:
        return UnpackingDot(tuple(over), children[0], children[1], self.precision, self.packing)


BLOCK = 32
"""How many activations of a `BlockDot` share a scale."""


class BlockOperands(NamedTuple):
    """What the operands of a `BlockDot` are made of, at each step of its depth."""

    codes: Expr
    unit: Expr
    total: Expr
    """The activations as int8, their block's scale, and the sum of that block."""
    words: Expr
    scale: Expr
    zero: Expr
    """The packed weights and their parameters, in panels."""


class BlockDot(Dot):
    """A `Dot` whose activations are int8 by block, so that it runs on the integer units."""

    def __init__(
        self, over: tuple[Index, ...], left: Expr, right: Expr, parts: BlockOperands, unit: ByteUnit
    ) -> None:
        super().__init__(over, left, right, DType.float32)
        self.parts, self.unit = parts, unit
        self._bind(over, left, right, *parts)

    def rebind(self, over: Sequence[Index], children: Sequence[Any]) -> Expr:
        left, right, *parts = children
        return BlockDot(tuple(over), left, right, BlockOperands(*parts), self.unit)
