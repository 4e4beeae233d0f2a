"""How the runtime hands a runner the inputs that a caller has given up."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, Protocol, runtime_checkable

from planish.ir.dims import Symbol
from planish.ir.expr import Value


@runtime_checkable
class ReusingRunner(Protocol):
    reusable: Collection[Value]
    """The inputs that it can make a result in the place of."""

    def reusing(
        self, tensors: Mapping[Value, Any], sizes: Mapping[Symbol, int], donated: Set[Value]
    ) -> Sequence[Any]:
        """Like a call. What is `donated` may have any strides, and no other node reads it."""
