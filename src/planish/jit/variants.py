"""The variants that a program has compiled so far, and the search among them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from planish.executable.guards import values_key
from planish.runtime.variant import Binding, Variant

_MOST = 1024
_FEWEST_EVICTED = 8
_SPARE_BYTES = 256 << 20


class Variants(tuple[Variant, ...]):
    """From the oldest to the newest. It is immutable, so a call needs no lock to search it."""

    def __init__(self, variants: Iterable[Variant] = ()) -> None:
        self._by_values: dict[tuple[str, ...], dict[object, list[Variant]]] = defaultdict(dict)
        """By the names of the inputs whose values are guarded, and then by those values."""
        self._for_any_values = [variant for variant in self if not variant.guards.fed]
        for variant in self:
            if fed := variant.guards.fed:
                self._by_values[(*fed,)].setdefault(values_key(fed, fed), []).append(variant)

    def find(self, tensors: Mapping[str, Any]) -> tuple[Variant, Binding] | None:
        for variant in self._for_any_values:
            if binding := variant.bind(tensors):
                return variant, binding
        for names, groups in self._by_values.items():
            for variant in groups.get(values_key(names, tensors), ()):
                if binding := variant.bind(tensors):
                    return variant, binding
        return None

    def adding(self, new: Variant) -> Variants:
        """The oldest go once there are very many, or their unshared weights take much memory."""
        kept, seen, total = [new], {*map(id, new.weights.values())}, 0
        budget = _SPARE_BYTES + sum(x.nbytes for x in new.weights.values())
        for variant in self[:-_MOST:-1]:
            own = {id(x): x.nbytes for x in variant.weights.values() if id(x) not in seen}
            seen.update(own)
            total += sum(own.values())
            if total > budget and len(kept) >= _FEWEST_EVICTED:
                break
            kept.append(variant)
        return Variants(kept[::-1])

    def weights(self) -> Iterable[Any]:
        """Each numeric one, once."""
        pairs = (pair for variant in self for pair in variant.weights.items())
        return {id(x): x for value, x in pairs if not value.dtype.numpy.hasobject}.values()
