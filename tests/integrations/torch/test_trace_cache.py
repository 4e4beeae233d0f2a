"""A graph that was traced before is read from disk, and only where it would be traced the same."""

import pytest
import torch
from support.pytorch import assert_same, compiled, counting_compiles
from torch.nn import functional as F

from planish.integrations.torch import backend


@pytest.fixture(autouse=True)
def traces(monkeypatch, tmp_path):
    """Has an item for each time that AOTAutograd ran."""
    counted, trace = [], backend.trace
    monkeypatch.setenv("PLANISH_CACHE", str(tmp_path))
    monkeypatch.setattr(backend, "trace", lambda *given: counted.append(1) or trace(*given))
    with torch.no_grad():
        yield counted


def afresh(function, **settings):
    torch._dynamo.reset()
    return compiled(function, **settings)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_second_compile_traces_and_compiles_nothing(traces, dynamic, monkeypatch):
    layer = torch.nn.Linear(4, 6)

    def function(x, total):
        total += x.sum(0)
        y = layer(x) * torch.tensor([1.0, 2, 3, 4, 5, -torch.inf])
        return y.t()[1:], F.relu(y).max(1), x[: x.shape[0] // 2] + 1

    with counting_compiles(monkeypatch) as compiles:
        for rows in (5, 7 if dynamic else 5):
            x, ours, theirs = torch.randn(rows, 4), torch.ones(4), torch.ones(4)
            fast = afresh(function, dynamic=dynamic, freeze=True)
            assert_same(fast(x, ours), function(x, theirs))
            assert_same(ours, theirs)
            assert len(traces) == len(compiles) == 1
            layer.reset_parameters()


def test_guards_that_tracing_added_hold_for_a_stored_trace(traces):
    def function(x):
        return F.interpolate(x, scale_factor=1.05, mode="linear")

    afresh(function, dynamic=True)(torch.randn(2, 3, 19))
    fast = afresh(function, dynamic=True)
    for length, count in [(18, 1), (30, 2)]:
        x = torch.randn(2, 3, length)
        assert_same(fast(x), function(x))
        assert len(traces) == count


def test_autocast_and_aliasing_are_in_the_key():
    def function(x, y):
        x.mul_(2)
        return x @ y

    for autocast, is_aliased in [(False, False), (True, False), (False, True)]:
        results = []
        for run in (afresh(function), function):
            x = torch.arange(9.0).view(3, 3)
            with torch.autocast("cpu", enabled=autocast):
                results.append(run(x, (x if is_aliased else x.clone()).t()))
        assert_same(*results)


def test_a_function_of_another_library_is_traced_each_time():
    factor = [2]
    scaled = torch.compiler.allow_in_graph(lambda x: x * factor[0])
    for factor[0] in (2, 3):
        assert afresh(lambda x: scaled(x))(torch.ones(1)) == factor[0]
