"""The limits on a model's size, and the error for unsupported operators."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from planish.errors import ModelError

MOST_ELEMENTS = 1 << 40
MOST_AXES = 32
MOST_PARTS = 1 << 14

MOST_NESTING = 30
"""How deep graphs and functions may be nested. Protobuf parses little more."""

TOO_DEEP = f"graphs and functions are nested more than {MOST_NESTING} deep"

MOST_NODES = 1_000_000
"""Functions count once for each call: a few that call each other can expand to billions."""


def check_rank(rank: object) -> None:
    if isinstance(rank, int) and rank > MOST_AXES:
        raise ModelError(f"a rank of {rank} is past the limit of {MOST_AXES}")


def check_size(shape: Sequence[object]) -> None:
    """Refuse a shape that is past a limit whatever its symbolic sizes are."""
    check_rank(len(shape))
    sizes = [size for size in shape if isinstance(size, int)]
    if min(sizes, default=0) < 0:
        raise ModelError(f"shape {list(shape)} has a negative size")
    if math.prod(size or 1 for size in sizes) > MOST_ELEMENTS:
        raise ModelError(f"shape {list(shape)} is past the limit of 2**40 elements")


def check_supported(unsupported: Mapping[str, Iterable[str]], node_count: int) -> None:
    """`unsupported` has, for each operator that is not supported, the nodes that use it."""
    if unsupported:
        lines = [f"  {what}: {', '.join(nodes)}" for what, nodes in unsupported.items()]
        raise ModelError("\n".join(["the model has unsupported operators:", *lines]))
    check_node_count(node_count)


def check_node_count(count: int) -> None:
    if count > MOST_NODES:
        raise ModelError(f"the model has {count:,} nodes or more, past the limit of {MOST_NODES:,}")


def check_part_count(count: int) -> None:
    if not 0 <= count <= MOST_PARTS:
        raise ModelError(f"a node cannot have {count:,} outputs; the limit is {MOST_PARTS:,}")
