"""torch.compile with planish behaves as eager mode does, or says that it left something to it."""

import gc
import tomllib
import weakref
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from support.pytorch import (
    assert_same,
    check_steady_state,
    check_update_in_place,
    compiled,
    counting_compiles,
    fresh_inference,
    noting_donations,
    planish_warnings,
)
from torch import nn
from torch.nn import functional as F

import planish
from planish.backends.cpu.backend import CpuBackend
from planish.frontends.torch.tensors import as_array, as_tensor
from planish.integrations.torch import backend, sharing
from planish.integrations.torch.live import Live
from planish.integrations.torch.samples import Samples


@pytest.fixture(autouse=True)
def _inference():
    with fresh_inference():
        yield


def check(function, *arguments, error=1e-4, **settings):
    assert_same(compiled(function, **settings)(*arguments), function(*arguments), error)


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3)).eval()


def test_entry_point():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["planish"]
    assert EntryPoint("planish", target, "torch_dynamo_backends").load() is backend.backend


def test_graph_that_dynamo_did_not_make():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    graph = torch.fx.symbolic_trace(nn.Sequential(layer, nn.ReLU()))
    graph.graph.output_node().args = (graph.graph.output_node().args,)
    graph.recompile()
    assert_same(backend.backend(graph, [x], {"fallback": False})(x), layer(x).relu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_memory_is_shared(dtype):
    x = torch.ones(3, 4, dtype=dtype)
    back = as_tensor(as_array(x).copy())
    assert as_array(x).ctypes.data == x.data_ptr()
    assert back.dtype == dtype
    assert torch.equal(back, x)
    assert x.untyped_storage().resizable()


LAYOUTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "permuted": lambda x: x.permute(1, 0, 3, 2),
    "gaps": lambda x: x[:, :, 1::2, 1:],
    "expanded": lambda x: x[:1, :, :1].expand(4, 4, 6, 6),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    x, weight = LAYOUTS[layout](torch.randn(4, 4, 6, 6)), torch.randn(5, 4, 3, 3)
    check(lambda x: (x + 1, F.conv2d(x, weight).relu(), x.sin().transpose(1, 2)[1:]), x)


def test_views_share_memory_as_in_eager():
    def function(x):
        y = x * 2
        return x.t(), y, y[1], y.view(-1), x.clone()

    x = torch.randn(3, 4)
    of_input, y, row, flat, copy = compiled(function)(x)
    assert of_input.data_ptr() == x.data_ptr() != copy.data_ptr()
    row.zero_()
    assert not y[1].any()
    assert not flat[4:8].any()


def test_mutation():
    def function(x, y):
        x[1:, ::2] += 1
        y.mul_(3)
        x.diagonal().fill_(7)
        return x.sum(0) + y

    ours = torch.randn(4, 4)
    theirs = ours.clone()
    assert_same(compiled(function)(ours, ours[0]), function(theirs, theirs[0]))
    assert_same(ours, theirs)


@pytest.mark.parametrize("freeze", [False, True])
def test_buffers_are_updated(freeze):
    ours, theirs = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    fast = compiled(ours, freeze=freeze)
    for x in torch.randn(2, 5, 3):
        assert_same(fast(x), theirs(x))
    assert_same(ours.state_dict(), theirs.state_dict())


def test_scalar_arguments(monkeypatch):
    def function(x, count, scale):
        return x[:count] * scale + count, torch.arange(x.shape[0] // 2) / x.shape[1], count * 2

    fast = compiled(function, dynamic=True)
    fast(torch.randn(9, 4), 3, 0.5)
    with counting_compiles(monkeypatch) as compiles:
        for arguments in [(torch.randn(12, 5), 7, 1.5), (torch.randn(8, 3), 2, -2.0)]:
            assert_same(fast(*arguments), function(*arguments))
    assert not compiles
    x = torch.randn(9, 4)
    assert_same(fast(x, -3, 0.5), function(x, -3, 0.5))
    assert fast(x, -4, 0.5)[2] == -8


def test_sizes_that_depend_on_data():
    def function(x):
        return x[x > 0].sum() * x.max().item(), x.nonzero()[:, 0] + 1, x.masked_select(x[0] < 1)

    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        check(function, torch.randn(5, 3).relu())


def test_autocast_and_inference_mode():
    model = network()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        check(model, torch.randn(4, 6), error=3e-2, freeze=True)


def test_random_numbers_are_pytorchs():
    def function(x):
        return F.dropout(x + torch.randn_like(x), 0.5) * 2

    x = torch.ones(20)
    torch.manual_seed(1)
    actual = compiled(function)(x)
    torch.manual_seed(1)
    assert_same(actual, function(x))


def test_max_with_indices():
    check(lambda x: torch.max(x, dim=1, keepdim=True), torch.randn(2, 5, 3))


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_transformer(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1) if norm_first else None
    check(lambda x: (layer(x, causal, padding), layer.self_attn(x, x, x, padding)), x)


# Falling back


@torch.library.custom_op("planish_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)

UNKNOWN = {
    "twice": lambda x: twice(x.sin()).cos(),
    "complex": lambda x: torch.complex(x.sin(), x).sqrt().abs().cos(),
    "qr": lambda x: torch.linalg.qr(x.sin())[1].cos(),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).cos(),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_unknown_operator_runs_in_pytorch(name, monkeypatch):
    function, x = UNKNOWN[name], torch.randn(4, 4)
    fast = compiled(function, fallback=True)
    with planish_warnings() as said, counting_compiles(monkeypatch) as compiles:
        for _ in range(2):
            assert_same(fast(x), function(x), error=1e-3)
    assert len(said) == 1
    assert name in said[0]
    assert len(compiles) == 2
    with pytest.raises(planish.PlanishError, match=name):
        compiled(function)(x)


def test_bits_are_read_as_another_type():
    check(lambda x: (x + 1).view(torch.int8) + 1, torch.arange(8.0).view(2, 4))


def test_gradients_run_in_pytorch():
    model, x = network(), torch.randn(4, 6)
    with torch.enable_grad():
        with planish_warnings() as said:
            for _ in range(2):
                compiled(model, fallback=True)(x).sum().backward()
        assert len(said) == 1
        assert "gradients" in said[0]
        assert model[0].weight.grad.any()
        with pytest.raises(planish.PlanishError, match="gradients"):
            compiled(model)(x)
    check(model, x)


def test_failure_in_the_compiler(monkeypatch):
    model, x = network(), torch.randn(4, 6)
    strict = compiled(model)
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "compile", lambda *_: 1 / 0)
        with planish_warnings() as said:
            check(model, x, fallback=True)
        assert len(said) == 1
        assert "ZeroDivisionError" in said[0]
        with pytest.raises(planish.PlanishError, match="ZeroDivisionError"):
            strict(x)
    assert_same(strict(x), model(x))


@pytest.mark.parametrize(("fallback", "error"), [(True, IndexError), (False, planish.PlanishError)])
def test_bad_index(fallback, error):
    table = nn.Embedding(5, 3)
    fast = compiled(table, fallback=fallback)
    for bad in (5, -1):
        with pytest.raises(error):
            fast(torch.tensor([1, bad]))
    assert_same(fast(torch.tensor([1, 4])), table.weight[[1, 4]])


def test_unknown_option():
    with pytest.raises(planish.PlanishError, match="frozen"):
        torch.compile(torch.sin, backend=backend.backend, options={"frozen": True})(torch.ones(2))


# Weights


def _replace(layer):
    layer.weight = nn.Parameter(torch.randn_like(layer.weight))


CHANGES = {
    "in place": lambda layer: layer.weight[2, 1].add_(3),
    "replaced": _replace,
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn_like(layer.weight)),
    "through data": lambda layer: layer.weight.data.mul_(2),
    "a quarter of the rows": lambda layer: layer.weight.data[2:4].neg_(),
    "half of the columns": lambda layer: layer.weight.data[:, 3:].neg_(),
    "one element": lambda layer: layer.weight.data[2, 1].add_(3),
}


@pytest.mark.parametrize("freeze", [False, True])
def test_changed_weights_show_and_compile_nothing(freeze, monkeypatch):
    model, x = network(), torch.randn(4, 6)
    fast = compiled(model, freeze=freeze)
    before, checked = fast(x), noting_donations(monkeypatch)
    with counting_compiles(monkeypatch) as compiles:
        for how, change in CHANGES.items():
            for _ in range(2):
                fast(x)
            checked.clear()
            assert_same(fast(x), before, error=0)
            assert not checked, "it is a shortcut that must notice the change"
            change(model[0])
            if freeze and how == "one element":
                planish.refresh(fast)
            assert not torch.allclose(model(x), before)
            assert_same(before := fast(x), model(x))
    assert not compiles


def test_frozen_weights_follow_a_fused_optimiser_and_batch_statistics():
    model, x = network(), torch.randn(4, 6)
    fast, optimiser = (
        compiled(model, freeze=True),
        torch.optim.AdamW(model.parameters(), fused=True),
    )
    with torch.enable_grad():
        model(x).sum().backward()
    for change in (lambda: None, optimiser.step, lambda: model.train()(x * 5 + 3)):
        change()
        assert_same(fast.eval()(x), model(x), error=1e-5)


def test_samples_cover_each_tensor_and_nothing_beside_it():
    memory = torch.zeros(4000, dtype=torch.float16)
    tensors = [memory[1], memory[3:6], memory[7:3007].view(30, 100)[:, :10].t()]
    samples = Samples(tensors)
    memory[[0, 2, 6, 3999]] = 1
    assert samples.are_same()
    for x in tensors:
        x.fill_(1)
        assert not samples.are_same()
        x.fill_(0)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("dynamo_holds_weights", [False, True])
def test_same_memory_read_another_way(freeze, dynamo_holds_weights):
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4)
    with torch._dynamo.config.patch(prepare_freezing=dynamo_holds_weights):
        for _ in range(2):
            check(model, x, freeze=freeze)
            model[0].weight.data = model[0].weight.data.t()


def test_live_weights_that_move_or_have_gaps():
    model, x = network(), torch.randn(4, 6)
    model[3].weight.data = torch.randn(3, 16)[:, ::2]
    model[3].bias.data = torch.randn(7)[4:]
    for moves in (True, True, False, False, True, False):
        if moves:
            memory = weakref.ref(model[0].weight.untyped_storage())
            model[0].weight.data = torch.randn(8, 6)
            assert memory() is None
        for layer in (model[0], model[3]):
            layer.weight.data[1, 2] += 1
        check(model, x)


def test_live_weights_much_larger_than_the_data():
    layers = nn.Conv2d(24, 40, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(240, 37)
    check(nn.Sequential(*layers), torch.randn(3, 24, 2, 3))


@pytest.mark.parametrize("freeze", [False, True])
def test_weight_that_decides_structure(freeze):
    class Stepping(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = nn.Buffer(torch.tensor(2))

        def forward(self, x):
            step = self.step.item()
            torch._check(step > 0)
            return x[::step].sum(0)

    model = Stepping()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for step in (2, 3, 2):
            (model.step if freeze else model.step.data).fill_(step)
            check(model, torch.randn(7, 3), freeze=freeze)


@pytest.mark.parametrize("freeze", [False, True])
def test_modules_of_one_kind_keep_their_own_weights(freeze, monkeypatch):
    models, x = [network(), network()], torch.randn(4, 6)
    for model in models * 3 + models[1:] * 4:
        check(model, x, freeze=freeze)
    memory = [weakref.ref(each[0].weight.untyped_storage()) for each in models]
    del model, models
    gc.collect()
    assert [each() for each in memory] == [None, None]
    with counting_compiles(monkeypatch) as compiles:
        check(network(), x, freeze=freeze)
    assert not compiles


def test_layers_that_share_a_graph_do_not_take_turns_to_be_bound(monkeypatch):
    first, second, x, bound = network(), network(), torch.randn(4, 6), []
    bind = Live._bind
    monkeypatch.setattr(Live, "_bind", lambda *given: bound.append(1) or bind(*given))
    for model in [first] * 3 + [second, first] * 3:
        check(model, x)
    assert len(bound) == 1


def test_a_shortcut_is_for_one_layout_and_type():
    graph = torch.fx.symbolic_trace(lambda x: (x * 2,))
    x = torch.randn(4, 4)
    fast = backend.backend(graph, [x], {"fallback": False})
    for each in (x, x, x, x.t(), x.t(), x.t(), x.t().contiguous()):
        assert torch.equal(fast(each)[0], each * 2)
    with pytest.raises(planish.PlanishError, match="dtype"):
        fast(x.int())


def test_graphs_of_one_model_share_their_frozen_weights(monkeypatch):
    made, pooled = [], sharing.pooled
    monkeypatch.setattr(sharing, "pooled", lambda x: made.append(pooled(x)) or made[-1])
    model = nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 96))
    for count in (1, 5):
        check(model, torch.arange(count), freeze=True, dynamic=False)
    assert len(made) == 2 * len({*map(id, made)}) > 0


def test_accelerate_compiles_pytorchs_own_modules(monkeypatch):
    model, x = network(), torch.randn(4, 6)
    expected = model(x)
    with counting_compiles(monkeypatch) as compiles:
        assert_same(planish.accelerate(model, fallback=False)(x), expected)
    assert len(compiles) == 1


def test_a_result_does_not_share_memory_with_an_input_that_it_was_copied_to():
    def function(x, at):
        y = x.index_copy(0, at, x.new_ones(1, 3))
        x.copy_(y)
        return y

    x = torch.zeros(4, 3)
    y = compiled(function)(x, torch.tensor([2]))
    assert_same(x, y)
    assert x.data_ptr() != y.data_ptr()
    assert x.sum() == 3


@pytest.mark.parametrize("freeze", [False, True])
def test_a_cache_is_updated_in_place(freeze, monkeypatch):
    check_update_in_place("cpu", freeze, monkeypatch)


@pytest.mark.parametrize("counters", [1, 3])
def test_a_cache_that_stays_is_checked_once(counters, monkeypatch):
    check_steady_state("cpu", counters, monkeypatch)


def test_an_input_that_comes_to_lie_in_a_cache(monkeypatch):
    def function(cache, rows, at):
        cache.index_copy_(0, at, rows)

    cache, at = torch.randn(6, 4).bfloat16(), torch.tensor([1, 2, 3])
    fast, donations = compiled(function), noting_donations(monkeypatch)
    for is_inside in (False, False, False, True, False):
        rows = cache[:3] if is_inside else torch.randn(3, 4).bfloat16()
        expected = cache.index_copy(0, at, rows)
        fast(cache, rows, at)
        assert_same(cache, expected, error=0)
    assert donations == [1, 1, 0]


def test_inputs_that_swap_their_values():
    def function(a, b, at):
        new_a, new_b = b.index_fill(0, at, 1), a.index_fill(0, at, 2)
        a.copy_(new_a)
        b.copy_(new_b)

    ours, fast = [torch.randn(4, 3), torch.randn(4, 3)], compiled(function)
    theirs = [x.clone() for x in ours]
    for at in torch.arange(4)[:, None]:
        fast(*ours, at)
        function(*theirs, at)
        assert_same(ours, theirs)
