"""How a graph of both CPU and CUDA tensors is cut. It is traced without data, and never run."""

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from planish.frontends.torch.decompositions import decompositions
from planish.integrations.torch import part
from planish.integrations.torch.options import Options
from planish.integrations.torch.partition import compile_parts
from planish.jit.devices import open_device

aten = torch.ops.aten


def places_of_parts(monkeypatch, function, **shapes):
    places = []
    monkeypatch.setattr(part, "open_like", lambda x: places.append(x.type) or open_device("cpu"))
    with FakeTensorMode():
        inputs = [torch.empty(shape, device=device) for device, shape in shapes.items()]
        module = make_fx(function, decompositions())(*inputs)
    compile_parts(module, {}, Options(fallback=False))
    module.graph.lint()
    return places


def to_gpu(x):
    return aten._to_copy(x, device=torch.device("cuda", 0))


def test_numbers_and_indices_on_the_host(monkeypatch):
    def function(x, scale):
        return aten.index(x.sin() * (scale + 1), [torch.arange(3) // 2]).cos() / scale

    assert places_of_parts(monkeypatch, function, cuda=(4, 4), cpu=()) == ["cpu", "cuda"]


def test_small_copies_go_first(monkeypatch):
    def function(x, step):
        for count in (1, 2, 3):
            x = x.sin() + to_gpu(step * count)
        return aten._to_copy(x, device=torch.device("cpu")).cos()

    assert places_of_parts(monkeypatch, function, cuda=(4,), cpu=(4,)) == ["cpu", "cuda", "cpu"]


def test_large_copies_wait_their_turn(monkeypatch):
    def function(x, weight):
        return x.sin() @ to_gpu(weight)

    assert places_of_parts(monkeypatch, function, cuda=(4, 512), cpu=(512, 512)) == ["cuda"] * 2
