"""Spells out the grouped products of a mixture of experts, for exported programs.

Each row is multiplied on its own. `torch.compile` leaves them to PyTorch, which is quicker at many.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def grouped_products() -> dict[Any, Callable[..., Any]]:
    """The operator of `transformers` exists only once that has been imported."""
    own = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    return {
        each.default: _by_rows for each in (torch.ops.aten._grouped_mm, own) if each is not None
    }


def _by_rows(x: Any, weights: Any, ends: Any = None, bias: Any = None, dtype: Any = None) -> Any:
    """The rows of each group follow those of the last. Any past the last end give zeros."""
    if (x.ndim, weights.ndim) != (2, 3) or bias is not None or dtype not in (None, x.dtype):
        return NotImplemented
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    groups = (ends <= rows).sum(1).clamp(max=weights.shape[0] - 1)
    products = torch.bmm(x[:, None], weights[groups])[:, 0]
    return torch.where(rows < ends[-1], products, 0)
