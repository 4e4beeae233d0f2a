"""Picks the schedule of each kernel: the code that writes its loops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from planish.backends.cpu.codegen.frame import Generated
from planish.backends.cpu.codegen.self_check import checked
from planish.backends.cpu.codegen.work import Alternative, SplitWork
from planish.backends.cpu.dots import (
    BlockDot,
    FedDot,
    PanelDot,
    SparseDot,
    UnpackingDot,
    WinogradDot,
)
from planish.backends.cpu.passes.winograd import short_line
from planish.backends.cpu.schedules import (
    attention,
    blocks,
    decoding,
    fed_weights,
    iterate,
    matmul,
    rows,
    sequential,
    sort,
    sparse,
    transposes,
    unpacking,
    windows,
    winograd,
)
from planish.backends.cpu.schedules.amx_attention import AmxAttention
from planish.backends.kernel import Kernel
from planish.executable.cpu.matmul_units import FMA, Shape
from planish.executable.cpu.target import Target
from planish.ir import dims
from planish.ir.reductions import Attend, anchor_of


def alternatives(kernel: Kernel, target: Target) -> list[Generated]:
    """Return a kernel's schedules: two, where a few rows need their own. A call runs one."""
    anchor = anchor_of(kernel.body) if kernel.kind == "map" else None
    for_few: Callable[[], Generated]
    counted = () if anchor is None else anchor.roles(kernel.indices).rows
    if isinstance(anchor, Attend):
        few, for_few = decoding.MOST_QUERIES, decoding.FewQueries(kernel, anchor, target).generate
    elif isinstance(anchor, UnpackingDot):
        few, for_few = unpacking.MOST_DIRECT_ROWS, partial(unpacking.direct, kernel, anchor, target)
    elif isinstance(anchor, FedDot):
        few = fed_weights.MOST_DIRECT_ROWS
        for_few = partial(fed_weights.for_few_rows, kernel, anchor, target)
    elif isinstance(anchor, WinogradDot) and len(anchor.over) == 2:
        few, counted = (
            short_line(dims.estimate(anchor.over[0].extent), anchor.dilation),
            counted[-1:],
        )
        for_few = matmul.Matmul(kernel, anchor, target).generate
    else:
        return [generate(kernel, target)]
    count = dims.extent_of(counted)
    if isinstance(count, int):
        return _with_merging(for_few() if count <= few else generate(kernel, target))
    both = {True: for_few(), False: generate(kernel, target)}
    return [
        replace(x, work=Alternative(x.work, count, few, is_few))
        for is_few, made in both.items()
        for x in _with_merging(made)
    ]


def _with_merging(made: Generated) -> list[Generated]:
    """Attention whose keys are in parts is launched again to merge them."""
    if not isinstance(made.work, SplitWork):
        return [made]
    return [made, replace(made, work=replace(made.work, only_merges=True))]


def generate(kernel: Kernel, target: Target) -> Generated:
    if kernel.kind in ("sort", "suppress"):
        return sort.generate(kernel, target)
    if kernel.kind == "iterate":
        return iterate.generate(kernel, target)
    if kernel.kind != "map":
        return sequential.generate(kernel, target)
    anchor = anchor_of(kernel.body)
    if isinstance(anchor, Attend):
        return _attention(kernel, anchor, target).generate()
    if isinstance(anchor, WinogradDot):
        return winograd.Winograd(kernel, anchor, target).generate()
    if isinstance(anchor, BlockDot):
        return blocks.BlockMatmul(kernel, anchor, target).generate()
    if isinstance(anchor, UnpackingDot):
        return unpacking.UnpackedPanels(kernel, anchor, target).generate()
    if isinstance(anchor, FedDot):
        return fed_weights.FedPanels(kernel, anchor, target).generate()
    if isinstance(anchor, SparseDot):
        return sparse.SparseMatmul(kernel, anchor, target).generate()
    if isinstance(anchor, PanelDot):
        return matmul.Matmul(kernel, anchor, target).generate()
    kernel = windows.with_groups_joined(kernel, target)
    if (window := windows.window_of(kernel, target)) is not None:
        return windows.generate(kernel, window, target)
    kernel = rows.with_divided_loops_split(kernel, target)
    if (operand := transposes.transposed_operand(kernel, target)) is not None:
        return transposes.generate(kernel, operand, target)
    return rows.generate(kernel, target)


def _attention(kernel: Kernel, attend: Attend, target: Target) -> attention.Attention:
    is_alike = attend.product.precision is attend.precision
    unit = target.without(Shape.square).unit_for(attend.precision) if is_alike else FMA
    if unit.shape is Shape.tile:
        unit = checked(target).unit_for(attend.precision)
    schedule = AmxAttention if unit.shape is Shape.tile else attention.Attention
    return schedule(kernel, attend, target, unit)
