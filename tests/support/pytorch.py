"""Compiles with torch.compile, and compares with eager mode."""

import contextlib
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from planish import progress
from planish.integrations.torch.backend import backend
from planish.jit import cache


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
    with torch.no_grad(), mock.patch.object(cache, "load", return_value=None):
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
        return self.function(x, *self.weights)
