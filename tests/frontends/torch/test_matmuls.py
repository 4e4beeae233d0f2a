"""Grouped, scaled and packed matmuls, and triangular solves."""

import numpy as np
import pytest
import torch
from support.pytorch import Holder, assert_same, compiled, fresh_inference
from torch.export import Dim, export

import planish
from planish.passes import quantized_weights


@pytest.fixture(autouse=True)
def _inference():
    with fresh_inference():
        yield


@pytest.fixture
def codes_kept(monkeypatch):
    """The type of each weight that a matmul reads as codes."""
    kept, find = [], quantized_weights._QuantizedWeightRewriter._quantized

    def noting(self, x):
        if found := find(self, x):
            kept.append(found.codes.value.dtype.name)
        return found

    monkeypatch.setattr(quantized_weights._QuantizedWeightRewriter, "_quantized", noting)
    return kept


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(4, 24, 16, dtype=torch.bfloat16))

    def forward(self, x, ends):
        return torch._grouped_mm(x.bfloat16(), self.weights.transpose(1, 2), ends).float()


def test_each_row_goes_through_its_own_expert():
    model, traced = Experts(), (torch.randn(8, 16), torch.tensor([2, 4, 6, 8], dtype=torch.int32))
    program = planish.compile(export(model, traced, dynamic_shapes=[{0: Dim.AUTO}, None]))
    for rows, ends in [(11, [0, 3, 3, 10]), (50, [17, 17, 33, 50]), (150, [1, 130, 140, 140])]:
        x, expected = torch.randn(rows, 16), torch.zeros(rows, 24)
        [actual] = program.run({"x": x.numpy(), "ends": np.int32(ends)}).values()
        for start, end, weight in zip([0, *ends], ends, model.weights, strict=False):
            expected[start:end] = x[start:end].bfloat16().float() @ weight.float().T
        np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("scales", [((), ()), ((16, 1), (1, 32))], ids=["tensor", "rows"])
def test_scaled_mm(scales):
    def function(x, weight, *rest):
        return torch._scaled_mm(x.to(weight.dtype), weight.t(), *rest, out_dtype=torch.float32)

    weight = torch.randn(32, 64).to(torch.float8_e4m3fn)
    model, x = (
        Holder(function, weight, *map(torch.rand, scales), torch.randn(32)),
        torch.randn(16, 64),
    )
    x[3, 5] = 1000
    assert_same(compiled(model, freeze=True)(x), model(x), error=1e-3)


@pytest.mark.parametrize("outputs", [16, 144])
def test_int4_weights_stay_packed(outputs, codes_kept):
    codes = torch.randint(16, (outputs, 64), dtype=torch.int32)
    scales = torch.rand(2, outputs, 2) / 8
    scales[0, 1, 0] = scales[1, 2] = 0
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    model = Holder(lambda x, w, s: torch._weight_int4pack_mm_for_cpu(x, w, 32, s), packed, scales)
    x = torch.randn(3, 64)
    for freeze in (False, True):
        assert_same(compiled(model, freeze=freeze)(x), model(x))
    assert codes_kept == ["uint4"]
    with pytest.warns(match="stay packed only with the option 'freeze'"):
        assert_same(compiled(model, fallback=True)(x), model(x))


def _gguf_q4_1(x, blocks):
    """As diffusers and ComfyUI-GGUF dequantise, on each call."""
    scale, offset = (blocks[:, at : at + 2].view(torch.float16).to(x.dtype) for at in (0, 2))
    codes = (blocks[:, None, 4:] >> torch.tensor([[0], [4]], dtype=torch.uint8)) & 15
    return x @ (scale * codes.flatten(1) + offset).view(-1, 64).t()


def _gguf_blocks():
    halves = (torch.randn(64, 2) / 8).half().view(torch.uint8)
    return torch.cat([halves, torch.randint(256, (64, 16), dtype=torch.uint8)], 1)


STORED = {
    "uint4": lambda: Holder(_gguf_q4_1, _gguf_blocks()),
    "int8": lambda: Holder(
        torch._weight_int8pack_mm,
        torch.randint(-128, 128, (32, 64), dtype=torch.int8),
        torch.rand(32).bfloat16() / 64,
    ),
    "float8_e4m3fn": lambda: Holder(
        lambda x, w, scales: x @ (w.float() * scales).to(x.dtype).t(),
        torch.randn(32, 64).to(torch.float8_e4m3fn),
        torch.rand(32, 1),
    ),
}


@pytest.mark.parametrize("codes", STORED)
def test_quantized_weights_stay_packed(codes, codes_kept):
    model, x = STORED[codes](), torch.randn(3, 64).bfloat16()
    assert_same(compiled(model, freeze=True)(x), model(x), error=0.1)
    assert [name.removeprefix("u") for name in codes_kept] == [codes.removeprefix("u")]


def test_layerwise_casting_stays_packed(codes_kept):
    hooks = pytest.importorskip("diffusers.hooks")
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 1), torch.nn.Linear(64, 32))
    hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)
    x = torch.randn(1, 2, 64)
    expected = model(x)
    assert_same(planish.accelerate(model, freeze=True, fallback=False)(x), expected)
    assert codes_kept == ["float8_e4m3fn"] * 2


@pytest.mark.parametrize(
    ("size", "upper", "left"), [(1, True, True), (7, True, False), (70, False, True)]
)
def test_solve_triangular(size, upper, left):
    def function(a, b):
        solve = torch.linalg.solve_triangular
        return solve(a, b, upper=upper, left=left, unitriangular=size == 70)

    a, b = torch.randn(2, size, size) / 8 + 2 * torch.eye(size), torch.randn(1, size, 3)
    b = b if left else b.mT
    a = a + (
        torch.full_like(a, torch.nan).tril(-1) if upper else torch.full_like(a, torch.nan).triu(1)
    )
    assert_same(compiled(function)(a, b), function(a, b))
