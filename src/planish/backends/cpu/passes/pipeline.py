"""The passes that the CPU adds to the shared ones, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planish.backends import integers
from planish.backends import split_reductions as splitting
from planish.backends.cpu.passes import matmuls, vectors
from planish.backends.cpu.passes.appends import recognise_appends
from planish.backends.cpu.passes.widening import widen_activations
from planish.executable.cpu.target import Target
from planish.ir.graph import Graph

_ENOUGH_REDUCTIONS = 8


def before_fusion(target: Target) -> Sequence[Callable[[Graph], Graph]]:
    def recode_left_operands(graph: Graph) -> Graph:
        return integers.recode_left_operands(graph, target.integers.left)

    return (recode_left_operands, recognise_appends)


def after_fusion(target: Target) -> Sequence[Callable[[Graph], Graph]]:
    def pack_operands(graph: Graph) -> Graph:
        return matmuls.pack_operands(graph, target)

    def split_reductions(graph: Graph) -> Graph:
        return splitting.split_reductions(graph, _ENOUGH_REDUCTIONS)

    return (
        widen_activations,
        pack_operands,
        split_reductions,
        vectors.lay_along_vectors,
        vectors.tabulate_positions,
    )
