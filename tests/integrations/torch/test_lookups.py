"""A graph that is passed modules finds the weights that they hold now."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from planish.integrations.torch.backend import backend
from planish.integrations.torch.lookups import Lookups


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x + self.shift


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def counting(monkeypatch, name):
    calls, method = [], getattr(Lookups, name)
    monkeypatch.setattr(Lookups, name, lambda *x: calls.append(1) or method(*x))
    return calls


def assert_as_eager(compiled, model, calls=3):
    for _ in range(calls):
        x = torch.randn(2, 4)
        torch.testing.assert_close(compiled(x), model(x))


def _reorder(model):
    first = model.layers[0]
    del model.layers[0]
    model.layers.append(first)


CHANGES = {
    "a parameter": lambda m: setattr(m.layers[2], "bias", nn.Parameter(torch.randn(4))),
    "past the hooks": lambda m: m.layers[2]._parameters.update(nn.Linear(4, 4)._parameters),
    "a buffer": lambda m: setattr(m, "shift", torch.randn(4)),
    "a layer": lambda m: m.layers.__setitem__(1, nn.Linear(4, 4)),
    "the order": _reorder,
    "a table": lambda m: setattr(m.layers[4], "_parameters", nn.Linear(4, 4)._parameters),
    "all attributes": lambda m: setattr(m.layers[3], "__dict__", {**vars(nn.Linear(4, 4))}),
    "the root's attributes": lambda m: setattr(m, "__dict__", {**vars(Stack())}),
    "assigned state": lambda m: m.load_state_dict(Stack().state_dict(), assign=True),
}


@pytest.mark.parametrize("freeze", [False, True])
def test_whatever_is_replaced_shows_in_the_next_call(freeze, monkeypatch):
    finds, remembered = counting(monkeypatch, "find"), counting(monkeypatch, "_remember")
    model = Stack()
    compiled = torch.compile(model, backend=backend, options={"freeze": freeze, "fallback": False})
    assert_as_eager(compiled, model)
    assert (len(finds), len(remembered)) == (3, 1)
    for change in CHANGES.values():
        change(model)
        assert_as_eager(compiled, model)
    assert len(remembered) == 1 + len(CHANGES)


def test_models_share_a_graph_and_none_is_kept_alive():
    function = torch.compile(lambda model, x: model(x), backend=backend, dynamic=False)
    function(Stack(), torch.randn(2, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(4):  # New ones take the addresses of the old.
            models = [Stack(), Stack()]
            for model in models * 2:
                assert_as_eager(lambda x, model=model: function(model, x), model, calls=2)
            weight = weakref.ref(model.layers[0].weight)
            del models, model
            gc.collect()
            assert weight() is None


def test_weights_of_several_modules_and_other_arguments_keep_their_order():
    first, second, scale = Stack(), Stack(), nn.Parameter(torch.randn(4))
    second.layers[1].weight = first.layers[0].weight

    def both(x):
        return second(first(x) * scale + x[:1] * len(x))

    assert_as_eager(torch.compile(both, backend=backend, dynamic=True), both)


def test_a_model_that_changes_on_every_call_is_seldom_remembered(monkeypatch):
    remembered, model = counting(monkeypatch, "_remember"), Stack()
    compiled = torch.compile(model, backend=backend)
    for step in range(20):
        model.layers[0].step = step
        assert_as_eager(compiled, model, calls=1)
    assert len(remembered) == 5


def test_a_back_end_that_wraps_this_one_keeps_its_graph():
    def checking(graph, example_inputs):
        compiled = backend(graph, example_inputs)

        def run(*arguments):
            torch.testing.assert_close([*compiled(*arguments)], [*graph(*arguments)])
            return graph(*arguments)

        return run

    model = Stack()
    assert_as_eager(torch.compile(copy.deepcopy(model), backend=checking), model)
