"""Counts the copies of a graph that tensors of data-dependent rank call for, one for each rank."""

from __future__ import annotations

from planish.errors import ModelError
from planish.ir.forms import Boxed, form_of
from planish.ops.builder import Tensor

_MOST_COPIES = 64


def rank_varies(x: Tensor) -> bool:
    return isinstance(x.value, Boxed) and not x.value.form.containers


def copies_after(x: Tensor, copies: int) -> int:
    """Return how many times the nodes after `x` are built, given that count for those before."""
    copies *= len(form_of(x.value).shapes)
    if copies > _MOST_COPIES:
        name = x.value.name
        raise ModelError(f"the ranks of {name!r} and others vary in over {_MOST_COPIES} ways")
    return copies
