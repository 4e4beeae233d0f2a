"""The operators that PyTorch is asked to spell in simpler ones, because no decoder reads them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions

from planish.frontends.torch import operators  # noqa: F401 - registers the decoders
from planish.frontends.torch.packed_matmuls import packed_matmuls
from planish.frontends.torch.registry import decoder_for

_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d addmv bucketize dist miopen_batch_norm
    narrow_copy native_batch_norm permute_copy tril_indices triu_indices unbind_copy
    upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    view_copy
"""


def draws_random_numbers(target: Any) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
    return is_seeded and "attention" not in str(target)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Random operators stay whole, for their parts would draw other numbers."""
    table = dict(torch.export.default_decompositions().materialize())
    table |= get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split()])
    table |= packed_matmuls()
    return {
        target: spelling
        for target, spelling in table.items()
        if decoder_for(target) is None
        and (target._can_decompose() or not draws_random_numbers(target))
    }
