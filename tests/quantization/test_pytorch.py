"""`quantize=` through the torch.compile back end, `accelerate` and exported programs."""

import pytest
from support.quantizing import relative_error

import planish

torch = pytest.importorskip("torch")


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(64, 96, False), torch.nn.Linear(96, 64, False)

    def forward(self, x):
        return self.down(self.up(x).relu())


@pytest.fixture
def model():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield Mlp().eval()


def is_int4(got, want):
    return 0.05 < relative_error(got, want.numpy()) < 0.15


def test_the_back_end_quantises_and_follows_changed_weights(model):
    from planish.integrations.torch.backend import backend

    compiled = torch.compile(model, backend=backend, options={"quantize": "int4"})
    x = torch.randn(7, 64)
    assert is_int4(compiled(x).numpy(), model(x))
    model.up.weight.copy_(torch.randn(96, 64))
    assert is_int4(compiled(x).numpy(), model(x))


def test_accelerate_and_exported_programs(model):
    want = model(x := torch.randn(7, 64))
    program = planish.compile(torch.export.export(model, (x,)), quantize="int4")
    assert is_int4(*program.run({program.inputs[0].name: x.numpy()}).values(), want)
    assert is_int4(planish.accelerate(model, quantize="int4")(x).numpy(), want)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"quantize": "int4", "freeze": False}, "needs freeze"), ({"quantize": True}, "must be None")],
)
def test_bad_options_are_refused(options, cause):
    from planish.integrations.torch.options import Options

    with pytest.raises(planish.PlanishError, match=cause):
        Options.of(options)
