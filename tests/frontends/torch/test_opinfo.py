"""A seeded share of PyTorch's OpInfo samples. benchmarks/opinfo.py runs them all."""

import pytest
import torch

pytest.importorskip("expecttest")
from support.opinfo import OPERATORS, outcome, samples_of

FLOATS = """
    __getitem__ addbmm as_strided atan2 cdist copysign diagonal_scatter div.floor_rounding hypot
    index_put index_reduce.amax linalg.det linalg.vector_norm log10 masked_scatter native_batch_norm
    nn.functional.adaptive_avg_pool2d nn.functional.avg_pool3d nn.functional.conv_transpose2d
    nn.functional.group_norm nn.functional.max_pool2d nn.functional.pad.reflect nn.functional.pdist
    nn.functional.bilinear scatter_reduce.mean slice_scatter sort unfold var_mean
"""
CASES = [(name, torch.float32) for name in FLOATS.split()]
CASES += [(name, torch.int64) for name in ("div.floor_rounding", "pow", "cumsum", "remainder")]
CASES += [(name, torch.bool) for name in ("add", "argsort", "lt", "sum")]
CASES += [(name, torch.bfloat16) for name in ("addmm", "nn.functional.layer_norm", "softmax")]


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_samples(name, dtype):
    op = OPERATORS[name]
    assert {outcome(op, sample) for sample in samples_of(op, dtype, 2)} == {("right", "")}
