"""A module that is traced in one pass means what it does in eager mode, or is refused."""

import numpy as np
import pytest
import torch

from planish.errors import InputError, ModelError
from planish.executable.signature import Port
from planish.frontends.torch.symbolic import traced_source
from planish.frontends.torch.tensors import as_array
from planish.jit.compiler import compile_source
from planish.jit.devices import open_device


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, torch.nn.Buffer(torch.arange(4.0))

    def forward(self, x):
        return (self.function(self, x),)


def traced(model):
    ports, weights = [Port("x", np.dtype(np.float32), ("n", 4))], {"scale": as_array(model.scale)}
    return traced_source(model, ports, {"n": 3}, "cpu", weights)


def test_work_in_place_literals_and_guards():
    def function(self, x):
        self.kept = y = x * self.scale
        y[:, 1:3] += torch.tensor([5.0, 7.0])
        return y / torch.tensor(x.shape[0]) if x.shape[0] < 6 else y

    model = Model(function)
    program = compile_source(traced(model), open_device("cpu"))
    assert not hasattr(model, "kept")
    for x in (torch.randn(1, 4), torch.randn(5, 4)):
        [result] = program.run({"x": x.numpy()}).values()
        np.testing.assert_allclose(result, model(x)[0], rtol=1e-6)
    with pytest.raises(InputError, match="< 6"):
        program.run({"x": np.zeros((6, 4), np.float32)})


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda self, x: x * self.scale.add_(1), "buffers"),
        (lambda self, x: setattr(self, "scale", x[0]) or x + 1, "buffers"),
        (lambda _, x: x * len(x), "fixes the size 'n'"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, cause):
    model = Model(function)
    with pytest.raises(ModelError, match=cause):
        traced(model)
    assert model.scale.tolist() == [0, 1, 2, 3]
