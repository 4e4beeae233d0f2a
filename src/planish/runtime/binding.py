"""Binds an Executable's symbols to the shapes of a call, in Python, and checks its guards."""

from __future__ import annotations

from collections.abc import Callable

from planish.executable.executable import Executable
from planish.ir.dims import Symbol
from planish.ir.requirements import check_requirements

Shapes = tuple[tuple[int, ...], ...]
"""Of the inputs that are plain tensors, in order."""
Binder = Callable[[Shapes], dict[Symbol, int] | None]
"""Returns None if a guard fails, and raises InputError if the model cannot take such shapes."""


def bind(executable: Executable, shapes: Shapes) -> dict[Symbol, int] | None:
    sizes: dict[Symbol, int] = {}
    # A decoder has dozens of inputs, but only two or three shapes among them.
    for declared, shape in set(zip(executable.input_shapes, shapes, strict=True)):
        if len(declared) != len(shape):
            return None
        for dim, size in zip(declared, shape, strict=True):
            if size != (sizes.setdefault(dim, size) if isinstance(dim, Symbol) else dim):
                return None
    if not executable.guards.hold_for_sizes(sizes):
        return None
    check_requirements(executable.graph.requirements, sizes)
    return sizes
