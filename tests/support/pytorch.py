"""Compiles with torch.compile, and compares with eager mode."""

import contextlib
import copy
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from planish import progress
from planish.frontends.torch.region import RegionSource
from planish.integrations.torch.backend import backend
from planish.integrations.torch.part import Part


def compiled(function, *, dynamic=None, fallback=False, freeze=False):
    options = {"fallback": fallback, "freeze": freeze}
    return torch.compile(function, backend=backend, dynamic=dynamic, options=options)


def assert_same(actual, expected, error=1e-4):
    """Values, types, shapes and strides."""
    ours, theirs = ([x for x in tree_leaves(y) if torch.is_tensor(x)] for y in (actual, expected))
    assert theirs
    torch.testing.assert_close(ours, theirs, rtol=error, atol=error, equal_nan=True)
    for a, b in zip(ours, theirs, strict=True):
        assert _strides(a) == _strides(b)


def _strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


@contextlib.contextmanager
def planish_warnings():
    """Collect the text of each warning that planish gives."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if str(each.message).startswith("planish")]


@contextlib.contextmanager
def counting_compiles(monkeypatch):
    """Collect an item for each time that kernels are generated."""
    stages = []
    with monkeypatch.context() as patch:
        patch.setattr(progress, "report", lambda s: s == "generating kernels" and stages.append(s))
        yield stages


@contextlib.contextmanager
def fresh_inference():
    """Every graph is compiled, whatever earlier runs left in the cache."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad(), mock.patch.object(RegionSource, "cache_key", lambda _: None):
        yield


class Function(torch.nn.Module):
    """torch.export takes only modules."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *x):
        return self.function(*x)


class Holder(torch.nn.Module):
    """Gives `function` its input, and then some weights."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(x, False) for x in weights)

    def forward(self, x):
        # PyTorch 2.11's Dynamo cannot unpack a ParameterList.
        return self.function(x, *[self.weights[n] for n in range(len(self.weights))])


class Cached(torch.nn.Module):
    """Writes a row into a buffer and then reads it all, as attention with a static cache does."""

    def __init__(self):
        super().__init__()
        self.layer, self.cache = torch.nn.Linear(8, 8), torch.nn.Buffer(torch.zeros(2, 6, 8))

    def forward(self, x, at):
        self.cache.index_add_(1, at, self.layer(x))
        return self.cache @ x.mT


def check_update_in_place(place, freeze, monkeypatch):
    ours, is_in_place, run = Cached().to(place), [], Part._run_in_place
    theirs, fast = copy.deepcopy(ours), compiled(ours, freeze=freeze)

    def noting(*arguments):
        results = run(*arguments)
        is_in_place.append(any(x is ours.cache for x in results))
        return results

    monkeypatch.setattr(Part, "_run_in_place", noting)
    for at in torch.tensor([[0], [3], [3], [5]], device=place):
        x, version = torch.randn(2, 1, 8, device=place), ours.cache._version
        assert_same([fast(x, at), ours.cache], [theirs(x, at), theirs.cache])
        assert ours.cache._version > version
        for each in (ours, theirs):
            each.layer.bias.data += 1
    assert is_in_place == [True] * 4
