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
from planish.integrations.torch.signature import Signature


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

    def __init__(self, counters=0):
        super().__init__()
        self.layer, self.cache = torch.nn.Linear(8, 8), torch.nn.Buffer(torch.zeros(2, 6, 8))
        self.counters = [f"counter{n}" for n in range(counters)]
        for n, name in enumerate(self.counters):
            self.register_buffer(name, torch.tensor(n))

    def forward(self, x, at):
        for name in self.counters:
            at = at + getattr(self, name)
            getattr(self, name).add_(1)
        self.cache.index_add_(1, at % 6, self.layer(x))
        return self.cache @ x.mT


def noting_donations(monkeypatch):
    """Collect, for each call that checks all its inputs, how many it updated in place."""
    counts, run = [], Signature.call

    def noting(*arguments):
        results, in_place = run(*arguments)
        counts.append(len(in_place))
        return results, in_place

    monkeypatch.setattr(Signature, "call", noting)
    return counts


def check_update_in_place(place, freeze, monkeypatch):
    ours, donations = Cached().to(place), noting_donations(monkeypatch)
    theirs, fast = copy.deepcopy(ours), compiled(ours, freeze=freeze)
    for at in torch.tensor([[0], [3], [3], [5]], device=place):
        x, version = torch.randn(2, 1, 8, device=place), ours.cache._version
        assert_same([fast(x, at), ours.cache], [theirs(x, at), theirs.cache])
        assert ours.cache._version > version
        for each in (ours, theirs):
            each.layer.bias.data += 1
    assert set(donations) == {1}


def check_steady_state(place, counters, monkeypatch):
    """A cache is checked twice when it is new, and from then on only that it has not moved."""
    ours, donations = Cached(counters).to(place), noting_donations(monkeypatch)
    theirs, fast = copy.deepcopy(ours), compiled(ours)
    at, kept = torch.tensor([1], device=place), []
    for _ in range(2):
        for x in torch.randn(5, 2, 1, 8, device=place):
            versions = [each._version for each in ours.buffers()]
            assert_same([fast(x, at), ours.state_dict()], [theirs(x, at), theirs.state_dict()])
            assert all(each._version > n for each, n in zip(ours.buffers(), versions, strict=True))
        kept.append((ours.cache, ours.cache.clone()))
        ours.cache = ours.cache.clone()
    assert donations == [1] * 4
    assert_same(*kept[0], error=0)
