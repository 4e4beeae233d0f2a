"""Schedules: the loops of each kind of kernel."""

from __future__ import annotations

from planish.backends.cpu.frame import Generated
from planish.backends.cpu.schedules import attention, matmul, rows, sequential, windows, winograd
from planish.backends.cpu.target import Target
from planish.backends.cpu.winograd import WinogradDot
from planish.backends.kernel import Kernel
from planish.ir.reductions import Attend, Dot, anchor_of


def generate(kernel: Kernel, target: Target) -> Generated:
    if kernel.kind != "map":
        return sequential.generate(kernel, target)
    anchor = anchor_of(kernel.body)
    if isinstance(anchor, Attend):
        return attention.Attention(kernel, anchor, target).generate()
    if isinstance(anchor, WinogradDot):
        return winograd.Winograd(kernel, anchor, target).generate()
    if isinstance(anchor, Dot):
        return matmul.Product(kernel, anchor, target).generate()
    if (window := windows.window_of(kernel, target)) is not None:
        return windows.generate(kernel, window, target)
    return rows.generate(kernel, target)
