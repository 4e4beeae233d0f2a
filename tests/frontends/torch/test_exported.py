"""planish.compile on what torch.export makes."""

import operator
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import torch_models as models
from support.pytorch import Function
from torch import nn
from torch.export import Dim, export
from torch.utils._pytree import tree_leaves

import planish
from planish.cli.main import main
from planish.frontends.torch import registry, saved
from planish.ir.control import Loop


def test_file_with_dynamic_sizes(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Upsample(scale_factor=2)).eval()
    sizes = [{0: Dim("batch", max=8), 3: Dim.AUTO}]
    exported = export(model, (torch.randn(2, 3, 8, 8),), dynamic_shapes=sizes)
    torch.export.save(exported, tmp_path / "model.pt2")
    program = planish.compile(tmp_path / "model.pt2")
    [port] = program.inputs
    assert (port.name, port.dtype, port.shape[1:3]) == ("input", np.float32, (3, 8))
    for x in (torch.randn(1, 3, 8, 5), torch.randn(5, 3, 8, 12)):
        [actual] = program.run({"input": x.numpy()}).values()
        np.testing.assert_allclose(actual, model(x).detach(), atol=1e-5)
    with pytest.raises(planish.PlanishError, match="at most 8"):
        program.run({"input": np.zeros((9, 3, 8, 8), np.float32)})


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
def test_interpolation(mode):
    model, x = nn.Upsample(size=(11, 7), mode=mode), torch.randn(1, 2, 5, 9)
    [actual] = planish.compile(export(model, (x,))).run({"input": x.numpy()}).values()
    np.testing.assert_allclose(actual, model(x), atol=1e-5)


def test_attention_that_pytorch_spells_out_is_one_kernel(tmp_path, capsys):
    """It does for operands of three axes."""
    model = Function(nn.functional.scaled_dot_product_attention)
    inputs = (*torch.randn(3, 2, 9, 16).half(), torch.ones(9, 9, dtype=torch.bool).tril(-1))
    torch.export.save(export(model, inputs), tmp_path / "model.pt2")
    feeds = {f"x_{n}": x.numpy() for n, x in enumerate(inputs)}
    [actual] = planish.compile(tmp_path / "model.pt2").run(feeds).values()
    np.testing.assert_allclose(actual, model(*inputs), atol=2e-3)
    assert main(["inspect", str(tmp_path / "model.pt2"), "--ir"]) == 0
    assert capsys.readouterr().out.count("attend(") == 1


def test_transformer(tmp_path):
    model, inputs = models.bert()
    planish.compile(export(model.eval(), (), inputs)).save(tmp_path / "bert.planish")
    program = planish.compile(tmp_path / "bert.planish")
    results = program.run({name: x.numpy() for name, x in inputs.items()})
    for actual, expected in zip(results.values(), model(**inputs).values(), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, 2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(4, 6, bias=False, proj_size=3),
        lambda: nn.GRU(4, 6, 2),
        lambda: nn.RNN(4, 6, nonlinearity="relu", bias=False, bidirectional=True),
    ],
    ids=["lstm", "projected", "gru", "rnn"],
)
@pytest.mark.filterwarnings("ignore:.*(_flat_weights|projections)")
def test_recurrent_layers_stay_loops(make):
    model, x = make().eval(), torch.randn(5, 7, 4)
    program = planish.compile(export(model, (x,)))
    assert any(isinstance(node, Loop) for node in program._variants[0].graph.nodes)
    results = program.run({"input": x.numpy()}).values()
    for actual, expected in zip(results, tree_leaves(model(x)), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


def test_inputs_belong_to_the_caller():
    program = planish.compile(export(Function(lambda x: x.add_(1).nonzero()), (torch.ones(3),)))
    x = np.array([0, -1, 2], np.float32)
    assert [each.tolist() for each in program.run({"x_0": x}).values()] == [[[0], [2]]]
    assert x.tolist() == [0, -1, 2]


def test_complex_weights():
    turns, x = torch.randn(4, dtype=torch.cfloat).conj(), torch.randn(4)
    model = Function(lambda x: torch.fft.ifft(x * turns).imag.clone().resize_(3))
    [actual] = planish.compile(export(model, (x,))).run({"x_0": x}).values()
    np.testing.assert_allclose(actual, model(x), atol=1e-6)


def test_random_numbers():
    model = Function(lambda x: (x + torch.randn(1000), torch.randperm(9)))
    normal, order = (
        planish.compile(export(model, (torch.ones(1),))).run({"x_0": torch.ones(1)}).values()
    )
    assert abs(normal.mean() - 1) < 0.2
    assert sorted(order) == list(range(9))


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (torch.randn_like, 0, 1),
        (torch.rand_like, 0.5, 12**-0.5),
        (torch.bernoulli, 0.2, 0.4),
        (lambda x: x.clone().bernoulli_(0.9), 0.9, 0.3),
    ],
)
def test_random_numbers_in_a_tensors_shape(draw, mean, deviation):
    x = torch.full([100, 200], 0.2)
    program = planish.compile(export(Function(draw), (x,)))
    [first], [second] = (program.run({"x_0": x.numpy()}).values() for _ in range(2))
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.05)
    assert not np.array_equal(first, second)


def test_an_unknown_operator_is_refused():
    with pytest.raises(planish.PlanishError, match="i0"):
        planish.compile(export(Function(torch.i0), (torch.ones(2, 3),)))


def test_a_norm_in_training_mode_keeps_its_statistics():
    norm, inputs = nn.BatchNorm1d(3), torch.randn(3, 4, 3)
    model = nn.Sequential(norm, Function(lambda x: x + norm.running_mean * norm.running_var))
    program = planish.compile(export(model, (inputs[0],)))
    for x in inputs:
        [actual] = program.run({"input": x.numpy()}).values()
        np.testing.assert_allclose(actual, model(x).detach(), atol=1e-5)


def test_what_is_not_an_exported_program(tmp_path):
    (tmp_path / "junk.pt2").write_bytes(b"junk")
    with pytest.raises(planish.PlanishError, match=r"junk\.pt2"):
        planish.compile(tmp_path / "junk.pt2")
    with pytest.raises(planish.PlanishError, match=r"torch\.export"):
        planish.compile(nn.ReLU())


def test_verify_against_eager_mode(tmp_path):
    torch.export.save(export(nn.Linear(3, 2), (torch.ones(4, 3),)), tmp_path / "model.pt2")
    assert main(["verify", str(tmp_path / "model.pt2"), "--against", "torch"]) == 0


@pytest.mark.parametrize("name", ["model.pt2", "model.planish"])
def test_inspect_names_nodes_and_kernels(name, tmp_path, capsys):
    exported = export(nn.Sequential(nn.Linear(3, 2), nn.Tanh()), (torch.ones(4, 3),))
    torch.export.save(exported, tmp_path / "model.pt2")
    planish.compile(exported).save(tmp_path / "model.planish")
    assert main(["inspect", str(tmp_path / name)]) == 0
    said = capsys.readouterr().out
    assert "PyTorch, " in said and "32 B of weights" in said
    assert "float32[4, 3]" in said and "tanh (tanh)" in said


def test_saved_graph_is_compiled_again(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 4).bfloat16()

        def forward(self, x, y, count):
            y.add_(1)
            z = self.layer(x.bfloat16()).float().masked_fill(y > 2, -torch.inf)
            return z.max(1).values, None, y.nonzero() + count, torch.arange(x.shape[0] // 2 + 1)

    model, rows = Model(), Dim("rows", min=3, max=8)
    sizes = [{0: rows}, {0: rows}, Dim.DYNAMIC]
    exported = export(model, (torch.ones(4, 3), torch.ones(4, 4), 3), dynamic_shapes=sizes)
    first = planish.compile(exported)
    first.save(tmp_path / "model.planish")
    assert __file__.encode() not in (tmp_path / "model.planish").read_bytes()
    again = planish.compile(tmp_path / "model.planish")
    assert (again.inputs, again.outputs) == (first.inputs, first.outputs)
    x, y = torch.randn(7, 3), torch.randint(-1, 3, (7, 4)).float()
    results = again.run({"x": x, "y": y, "count": np.array(5)})
    expected = [each for each in model(x, y, 5) if each is not None]
    for actual, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted.detach(), atol=2e-2)
    with pytest.raises(planish.PlanishError, match="at least 3"):
        again.run({"x": x[:2], "y": y[:2], "count": np.array(5)})


def test_every_function_that_is_read_has_a_name_in_the_file():
    named = (str, torch._ops.OpOverload)
    functions = {target for target in registry._DECODERS if not isinstance(target, named)}
    assert functions == set(saved.FUNCTIONS.values()) - {operator.getitem}


WITHOUT_PYTORCH = """
import sys, numpy, planish
sys.modules["torch"] = None
[result] = planish.load(sys.argv[1]).run({"input": numpy.ones((1, 3), "f")}).values()
print(*result.flat)
try:
    planish.compile(sys.argv[1])
except planish.PlanishError as error:
    print(error)
"""


def test_saved_program_runs_without_pytorch(tmp_path):
    model, path = nn.Linear(3, 2), tmp_path / "model.planish"
    exported = export(model, (torch.ones(4, 3),), dynamic_shapes=[{0: Dim.DYNAMIC}])
    planish.compile(exported, shapes={"input": (1, 3)}).save(path)
    command = [sys.executable, "-c", WITHOUT_PYTORCH, path]
    numbers, refusal = subprocess.check_output(command, text=True).splitlines()
    expected = model(torch.ones(3)).detach()
    np.testing.assert_allclose([*map(float, numbers.split())], expected, atol=1e-6)
    assert "needs the package torch" in refusal
    with pytest.raises(planish.PlanishError, match=r"expected \[1, 3\]"):
        planish.compile(path).run({"input": torch.ones(4, 3)})
