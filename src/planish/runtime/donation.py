"""Decides which of the inputs that a call donates can really be given to a runner."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from planish.backends.cpu.memory import address_of
from planish.backends.donation import Donated
from planish.errors import InputError
from planish.ir.signature import Port, own_name
from planish.runtime.variant import Variant


def donated_names(donate: Collection[str], ports: Sequence[Port]) -> set[str]:
    names = {port.name for port in ports}
    donated = {name if name in names else own_name(name, ports) for name in donate}
    for name in donated - names:
        raise InputError(f"donate names {name!r}, but the inputs are {[p.name for p in ports]}")
    return donated


def offered(tensors: Mapping[str, Any], donated: set[str], variant: Variant) -> list[Any]:
    """Return the inputs as a variant takes them. Donated ones may come with any strides."""
    given = dict(tensors)
    free = (donated & variant.reusable) - _sharing_memory(tensors)
    for name in donated:
        if isinstance(x := given.get(name), np.ndarray):
            given[name] = Donated(x) if name in free else np.asarray(x, order="C")
    return list(given.values())


def _sharing_memory(tensors: Mapping[str, Any]) -> set[str]:
    """One array of zeros often stands for every cache of a first call."""
    spans = sorted(
        (address_of(x), max(x.nbytes, len(x) * x.strides[0] if x.ndim else 0), name)
        for name, x in tensors.items()
        if isinstance(x, np.ndarray) and x.size
    )
    shared: set[str] = set()
    end, last = 0, ""
    for start, size, name in spans:
        if start < end:
            shared |= {name, last}
        if start + size > end:
            end, last = start + size, name
    return shared
