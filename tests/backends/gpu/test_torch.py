"""torch.compile on the GPU back end. With no card, CPU tensors go to Triton's interpreter."""

import pytest
import torch
from support.onnx_text import parse
from support.pytorch import (
    Holder,
    assert_same,
    check_steady_state,
    check_update_in_place,
    compiled,
    counting_compiles,
    fresh_inference,
    planish_warnings,
)

import planish
from planish.integrations.torch import part


@pytest.fixture
def place(gpu, monkeypatch):
    if gpu.hardware.target.interpreted:
        monkeypatch.setattr(part, "open_like", lambda _: gpu)
    with fresh_inference():
        yield gpu.hardware.place


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_and_sizes_change(place, freeze):
    conv = torch.nn.Conv2d(3, 16, 3).to(place)

    def function(x, scale):
        y = conv(x).relu() * scale
        attended = torch.nn.functional.scaled_dot_product_attention(*[y.transpose(1, 3)] * 3)
        return y, attended.contiguous(), torch.arange(x.shape[0], device=place)

    fast = compiled(function, dynamic=True, freeze=freeze)
    for batch in (2, 4, 4, 4):
        x = torch.randn(batch, 3, 5, 6, device=place).to(memory_format=torch.channels_last)
        conv.weight.mul_(0.9)
        assert_same(fast(x, 1 / batch), function(x, 1 / batch), error=1e-2)
    for _ in range(2):  # The second takes the address that the weight had at the last call.
        conv.weight.data = conv.weight.data * 2
    for _ in range(3):
        assert_same(fast(x, 0.3), function(x, 0.3), error=1e-2)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_graph_reads_weights_that_change_unseen(place, freeze, monkeypatch):
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3))).to(place)
    fast, x = compiled(model, freeze=freeze), torch.randn(4, 16, device=place)
    with counting_compiles(monkeypatch) as compiles:
        for _ in range(4):
            model[1].weight.data.copy_(torch.randn(16, 16))
            for _ in range(3):  # The third takes a shortcut, and so does the next after a change.
                assert_same(fast(x), model(x))
    assert len(compiles) == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_a_weight_that_is_transposed_where_it_lies(place, freeze):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4)).to(place)
    fast, x = compiled(model, freeze=freeze), torch.randn(3, 4, device=place)
    for _ in range(3):
        for _ in range(3):
            assert_same(fast(x), model(x))
        model[0].weight.data = model[0].weight.data.t()


def test_freezing_copies_no_weight_that_is_read_as_it_is(gpu, place, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Embedding(50, 32), torch.nn.Linear(32, 32)).to(place)
    monkeypatch.setattr(type(gpu), "upload", lambda *_: pytest.fail("a weight was uploaded"))
    fast, ids = compiled(model, freeze=True), torch.arange(20, device=place)
    for _ in range(3):
        assert_same(fast(ids), model(ids))
        model[0].weight.data = model[0].weight.data * 2


def test_a_frozen_model_that_leaves_the_gpu_frees_it(card, place):
    model, x = torch.nn.Embedding(2048, 2048), torch.arange(4, device=place)
    fast, before = compiled(model, freeze=True), torch.cuda.memory_allocated()
    for _ in range(2):
        expected = fast.to(place)(x).cpu()
        assert torch.cuda.memory_allocated() - before < 1.1 * model.weight.nbytes
        assert_same(expected, model.cpu()(x.cpu()))
        torch.cuda.empty_cache()
        assert torch.cuda.memory_allocated() - before < 0.1 * model.weight.nbytes


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("freeze", [False, True])
def test_a_bad_index_leaves_the_gpu_usable(place, fallback, freeze):
    table = torch.nn.Embedding(5, 3).to(place)
    fast = compiled(table, fallback=fallback, freeze=freeze)
    for _ in range(4):
        with pytest.raises(planish.PlanishError, match="index out of range"):
            fast(torch.tensor([1, 5], device=place))
        assert_same(fast(torch.tensor([1, 4], device=place)), table.weight[[1, 4]])


def test_an_unknown_operator_runs_in_pytorch(place):
    def function(x):
        return torch.special.bessel_j0(x.sin()).cos()

    fast, x = compiled(function, fallback=True), torch.randn(4, 4, device=place)
    with planish_warnings() as said:
        assert_same(fast(x), function(x), error=1e-3)
    assert len(said) == 1


def test_a_graph_on_two_devices(card, place):
    def function(x, on_host, scale):
        y = (x * scale + on_host.exp().to(x.device)).softmax(1)
        return y, y.sum(0).cpu() + on_host

    fast = compiled(function)
    for scale in (2.0, 3.0, 4.0):
        arguments = torch.randn(4, 8, device=place), torch.randn(8), torch.tensor(scale)
        assert_same(fast(*arguments), function(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_transformer_is_as_exact_as_in_eager_mode(card, place, dtype):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
    x = torch.randn(3, 70, 128, device=place).to(dtype)
    exact = layer.eval().to(place, dtype).double()(x.double())
    eager, fast = layer.to(dtype)(x), compiled(layer, freeze=True)
    for _ in range(3):
        assert (fast(x) - exact).norm() <= max(2 * (eager - exact).norm(), 1e-5 * exact.norm())


def test_a_session_reads_and_writes_at_addresses_on_the_gpu(card, place):
    model = parse("g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }")
    session = planish.InferenceSession(model, providers=["CUDAExecutionProvider"])
    x, y = torch.randn(2, 9, device=place)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", place.index, "float32", x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", place.index, "float32", y.shape, y.data_ptr())
    binding.bind_output("z", "cuda")
    for _ in range(3):
        x.normal_()
        session.run_with_iobinding(binding)
        assert torch.equal(y, -x)
        assert binding.copy_outputs_to_cpu()[1].tolist() == x.abs().tolist()


def test_a_pipeline_takes_a_new_adapter(card, place, monkeypatch):
    from support.pipelines import WIDTH, lora, small_pipeline

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    pipeline = planish.accelerate(small_pipeline().to(place), fallback=False)
    prompt, negative = torch.randn(2, 1, 5, WIDTH, device=place)

    def make():
        return pipeline(
            prompt_embeds=prompt,
            negative_prompt_embeds=negative,
            num_inference_steps=3,
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
        ).images

    images = []
    for hotswap in (False, True):
        pipeline.load_lora_weights(lora(), adapter_name="style", hotswap=hotswap)
        images.append(make())
        with torch.compiler.set_stance("force_eager"):
            assert_same(images[-1], make(), error=1e-3)
    assert (images[0] - images[1]).abs().max() > 3e-3


def test_running_totals_do_not_drift(place):
    def function(x):
        return x.cumsum(0), (1 + x * 1e-5).cumprod(0)

    x = torch.full((20_000,), 0.1)
    actual = [y.cpu() for y in compiled(function)(x.to(place))]
    torch.testing.assert_close(actual, list(function(x)), rtol=1e-6, atol=0)


def test_an_overflow_in_float16_is_seen(place):
    def function(x):
        return (x * 300 / 300).isinf(), (x * 300).nan_to_num()

    x = torch.tensor([1, 200, 300, -300], dtype=torch.float16, device=place)
    assert_same(compiled(function)(x), function(x), error=0)


@pytest.mark.parametrize("scale", [1.01, (3, 1.01), 2.02])
def test_interpolate_by_a_scale_that_rounds_away(card, place, scale):
    def function(x):
        resize = torch.nn.functional.interpolate
        modes = "nearest", "nearest-exact", "bilinear", "bicubic"
        plain = [resize(x, scale_factor=scale, mode=mode) for mode in modes]
        return *plain, resize(x, scale_factor=scale, mode="bilinear", antialias=True)

    x = torch.randn(1, 2, 8, 40, device=place)
    assert_same(compiled(function)(x), function(x), error=1e-3)


def test_int4_weights_in_the_layout_of_tensor_cores(card, place):
    codes = torch.randint(256, (64, 128), dtype=torch.uint8, device=place)
    scales = torch.rand(8, 64, 2, device=place).bfloat16() / 16
    x = torch.randn(3, 256, device=place).bfloat16()
    for tiles in (2, 8):
        packed = torch._convert_weight_to_int4pack(codes, tiles)
        model = Holder(lambda x, w, s: torch._weight_int4pack_mm(x, w, 32, s), packed, scales)
        assert_same(compiled(model, freeze=True)(x), model(x), error=0.05)


@pytest.mark.parametrize("rows", [6, 40])
def test_grouped_matmul(place, rows):
    def function(x, weights):
        ends = torch.arange(1, 4, device=x.device, dtype=torch.int32) ** 2 * rows // 9
        return torch._grouped_mm(x, weights.mT, ends)

    weights, x = torch.randn(3, 16, 32).bfloat16() / 4, torch.randn(rows, 32).bfloat16()
    fast = compiled(Holder(function, weights).to(place), freeze=True)
    assert_same(fast(x.to(place)).cpu(), function(x, weights), error=0.05)


def test_scaled_matmul_and_triangular_solve(place):
    def function(x, weight):
        scale = torch.tensor(0.01, device=x.device)
        a = torch._scaled_mm(x.to(weight.dtype), weight.t(), scale, scale + 1, out_dtype=x.dtype)
        return torch.linalg.solve_triangular(a, x, upper=False, unitriangular=True)

    weight, x = torch.randn(16, 32).to(torch.float8_e4m3fn), torch.randint(-4, 5, (16, 32)).float()
    fast = compiled(Holder(function, weight).to(place), freeze=True)
    assert_same(fast(x.to(place)).cpu(), function(x, weight), error=1e-2)


def test_tf32_follows_pytorchs_switch(card, place, monkeypatch):
    a, b = torch.randn(2, 256, 256, device=place)
    exact, errors = a.double() @ b.double(), []
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        errors.append((compiled(torch.matmul)(a, b) - exact).norm() / exact.norm())
    assert errors[0] < 1e-6
    assert 1e-5 < errors[1] < 1e-2 or not card.target.has_tf32


@pytest.mark.parametrize("freeze", [False, True])
def test_a_cache_is_updated_in_place(place, freeze, monkeypatch):
    check_update_in_place(place, freeze, monkeypatch)


def test_a_cache_that_stays_is_checked_once(place, monkeypatch):
    check_steady_state(place, 3, monkeypatch)
