"""How the runtime hands a runner an input that the caller has given up."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple, Protocol, runtime_checkable

from planish.ir.dtypes import Array
from planish.ir.expr import Value


class Donated(NamedTuple):
    """It may have any strides. Nothing else in the call reads its memory."""

    array: Array


@runtime_checkable
class ReusingRunner(Protocol):
    reusable: Collection[Value]
    """The inputs that it takes as `Donated`, to make a result in their place."""
