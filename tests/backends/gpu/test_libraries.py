"""Candidates that call cuBLASLt and cuDNN. With no GPU, stand-ins take the libraries' place."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from support.arrays import noise
from support.built import Built, assert_close, weight
from support.onnx_text import parse
from support.quantizing import relative_error

import planish
from planish.backends.gpu.libraries import attention as attention_calls
from planish.backends.gpu.libraries import convolution, epilogue, matmul
from planish.ir.scalar import Op
from planish.ops.core import elementwise, linear, views
from planish.ops.nn import activations, attention
from planish.runtime.gpu.autotune import Autotuner
from planish.runtime.gpu.hardware import Hardware

BF16 = ml_dtypes.bfloat16
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, BF16: 2e-2}
MATMUL, CONVOLUTION, ATTENTION = "cuBLASLt matmul", "cuDNN convolution", "cuDNN attention"
EPILOGUE = " and an epilogue"


@pytest.fixture(autouse=True)
def libraries_win(monkeypatch, tmp_path):
    """At any size. On a GPU the candidates are still timed, which captures them."""
    for module in (epilogue, convolution, attention_calls):
        monkeypatch.setattr(module, "LEAST_WORK", 0)
    for module in (epilogue, attention_calls):
        monkeypatch.setattr(module, "LEAST_DYNAMIC_WORK", 0)
    monkeypatch.setattr(matmul, "_LEAST_DEPTH", 0)
    monkeypatch.setattr("planish.runtime.gpu.autotune._LIBRARY_SECONDS", -1000)
    monkeypatch.setattr(Hardware, "seconds", lambda _, trials: [0] * len(trials))
    monkeypatch.setenv("PLANISH_CACHE", str(tmp_path))


def libraries_in(program):
    """Return those that the last shape uses."""
    [runner] = program._variants[0].runners.values()
    *_, shape = runner.shapes.values()
    return [x.candidate.name for x in shape.choices if x.candidate and x.candidate.call]


def check(gpu, function, dtype, **shapes):
    """A call steps through the kernels, the second captures them, and the third replays."""

    def thrice(**inputs):
        y = function(**inputs)
        return y, *(elementwise.apply(op, y) for op in (Op.neg, Op.abs))

    source = Built(thrice, **{name: (dtype, shape) for name, shape in shapes.items()})
    calls = [source.feeds(seed) for seed in range(3)]
    return libraries_in(source.check(*calls, device=gpu, tolerance=TOLERANCES[dtype]))


def add(a, b):
    return elementwise.apply(Op.add, a, b)


def dense(x, width=48, seed=1):
    return add(linear.matmul(x, weight(x, x.shape[-1], width, seed=seed)), weight(x, width, seed=9))


def swap(x):
    return views.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def scaled(x):
    return linear.gemm(x, weight(x, 32, 48), weight(x, 48), alpha=0.25)


def gate(x):
    return elementwise.apply(
        Op.mul, activations.activate(activations.relu, dense(x)), dense(x, seed=2)
    )


MATMULS = {
    "bias": (dense, [24, 32], ""),
    "one row": (dense, [1, 32], ""),
    "scale": (scaled, [24, 32], ""),
    "residual": (lambda x: add(dense(x, 32), x), [2, 24, 32], ""),
    "activation": (lambda x: elementwise.apply(Op.tanh, dense(x)), [24, 32], EPILOGUE),
    "sum used twice": (
        lambda x: activations.activate(lambda a: a / (abs(a) + 1), dense(x)),
        [24, 32],
        EPILOGUE,
    ),
    "row bias": (lambda x: add(dense(x), weight(x, 24, 1)), [24, 32], EPILOGUE),
    "batch": (lambda x: linear.matmul(x, swap(x)), [3, 24, 32], ""),
    "transposed left": (lambda x: linear.matmul(swap(x), x), [3, 24, 32], ""),
    "slice of each item": (lambda x: dense(views.strided(x, {1: (8, 16, 1)})), [3, 32, 32], ""),
    "merged": (lambda x: add(add(dense(x), dense(x, seed=2)), dense(x, seed=3)), [24, 32], ""),
    "gate": (gate, [24, 32], EPILOGUE),
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", MATMULS)
def test_matmuls(gpu, name, dtype):
    function, shape, rest = MATMULS[name]
    assert check(gpu, function, dtype, x=shape) == [MATMUL + rest]


@pytest.mark.parametrize(("dtype", "rest"), [(BF16, ""), ("float16", EPILOGUE)])
def test_only_bfloat16_takes_the_librarys_gelu(gpu, dtype, rest):
    def layer(x):
        return activations.activate(activations.gelu_tanh, dense(x))

    assert check(gpu, layer, dtype, x=[24, 32]) == [MATMUL + rest]


@pytest.mark.parametrize("activation", [activations.gelu_tanh, lambda x: x])
def test_float8_with_scales_by_row_and_column(card, activation):
    source = Built(lambda x: activations.activate(activation, dense(x, 128)), x=(BF16, [64, 256]))
    feeds = {"x": (noise(64, 256) * np.logspace(0, 2, 64)[:, None]).astype(BF16)}
    program, [want] = source.program(card, quantize="fp8"), source.expected(feeds)
    assert max(map(relative_error, program.run(feeds)["y0"], want)) < 0.1
    assert libraries_in(program)[0].startswith(MATMUL)


def test_pytorchs_switches_for_coarser_sums_are_not_followed(card, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    source = Built(lambda x, w: linear.matmul(x, w), x=[256, 256], w=[256, 256])
    feeds = {name: x * np.float32(1.0001) for name, x in source.feeds().items()}
    assert libraries_in(source.check(feeds, device=card, tolerance=2e-6)) == [MATMUL]


def test_a_narrowed_sum_may_pass_the_largest_float16(gpu):
    def layers(x):
        y = elementwise.pointwise(lambda a: a * 1e-5, linear.matmul(x, swap(x)))
        return add(linear.matmul(y, y), elementwise.pointwise(lambda a: a * 8, weight(x, 32)))

    source, x = Built(layers, x=[32, 32]), np.full((32, 32), 100, np.float32)
    program = source.program(gpu, "float16")
    assert_close(program.run({"x": x})["y0"], source.expected({"x": x})[0], 2e-3)
    assert len(libraries_in(program)) == 2


@pytest.mark.parametrize(
    ("windows", "groups", "size"),
    [
        ([linear.Window(3, before=1, after=1)] * 2, 1, 8),
        ([linear.Window(3, 2, before=1, after=1)] * 2, 4, 8),
        ([linear.Window(3, 2, before=1, after=1)] * 2, 1, 7),
        ([linear.Window(3, 1, 2, before=2, after=2), linear.Window(5, before=1, after=1)], 2, 8),
        ([linear.Window(3, before=1, after=1)] * 3, 1, 4),
    ],
)
@pytest.mark.parametrize("batch", [1, 2])
def test_convolutions(gpu, windows, groups, size, batch):
    [name] = convolved(gpu, windows, groups, size, batch)
    assert name.startswith(CONVOLUTION)


def test_unequal_padding_keeps_to_our_kernel(gpu):
    assert convolved(gpu, [linear.Window(3, before=2, after=0)] * 2, 1, 8, 1) == []


def convolved(gpu, windows, groups, size, batch):
    def layer(x):
        inner = [*range(1, x.rank - 1)]
        filters = weight(x, 32, 16 // groups, *(window.size for window in windows))
        y = linear.conv(views.transpose(x, [0, x.rank - 1, *inner]), filters, windows, groups)
        return views.transpose(linear.add_bias(y, weight(x, 32)), [0, *(n + 1 for n in inner), 1])

    return check(gpu, layer, "float16", x=[batch, *[size] * len(windows), 16])


def attending(masks=(), by_token=False):
    def layer(q, k, v):
        heads = [views.transpose(x, [0, 2, 1, 3]) if by_token else x for x in (q, k, v)]
        y = attention.attend(*heads, list(masks)).output
        return views.transpose(y, [0, 2, 1, 3]) if by_token else y

    return layer


@pytest.mark.parametrize("dtype", ["float16", BF16])
@pytest.mark.parametrize(
    ("masks", "queries", "keys", "by_token"),
    [
        ([], [2, 2, 64, 32], [2, 2, 96, 32], False),
        ([], [1, 64, 4, 32], [1, 72, 2, 32], True),
        ([attention.window_mask(0, None, 0)], [2, 80, 4, 32], [2, 80, 2, 32], True),
        ([attention.window_mask(0, None, 0)], [1, 1, 64, 32], [1, 1, 64, 32], False),
    ],
)
def test_attention(gpu, dtype, masks, queries, keys, by_token):
    assert check(gpu, attending(masks, by_token), dtype, q=queries, k=keys, v=keys) == [ATTENTION]


@pytest.mark.parametrize(
    "mask", [attention.window_mask(0, 9, 0), attention.window_mask(-2, None, 0)]
)
def test_other_masks_keep_to_our_kernel(gpu, mask):
    shapes = dict.fromkeys("qkv", (1, 1, 64, 16))
    assert check(gpu, attending([mask]), "float16", **{k: [*x] for k, x in shapes.items()}) == []


def test_attention_with_an_epilogue_is_captured_by_another_thread(gpu):
    def layer(x):
        y = elementwise.apply(Op.tanh, attending()(x, x, x))
        return y, elementwise.apply(Op.neg, y), elementwise.apply(Op.abs, y)

    source = Built(layer, x=("float16", [1, 2, 64, 32]))
    program, feeds = source.check(device=gpu, tolerance=2e-3), source.feeds(1)
    with ThreadPoolExecutor(1) as pool:
        for results in pool.map(program.run, [feeds] * 3):
            assert_close(results["y0"], source.expected(feeds)[0], 2e-3)
    assert libraries_in(program) == [ATTENTION + EPILOGUE]


@pytest.mark.parametrize("axis", [1, 2])
def test_the_library_writes_into_a_concatenation(gpu, axis):
    def pieces(x, y):
        flat = dense(views.reshape(x, [48, 32]))
        return dense(views.concat([views.reshape(flat, [2, 24, 48]), dense(y)], axis))

    assert check(gpu, pieces, "float16", x=[2, 24, 32], y=[2, 24, 16]) == [MATMUL] * 3


def test_trials_read_other_weights_in_turn_and_leave_no_trace(gpu, monkeypatch):
    def seconds(_, trials):
        read.append({x.data_ptr() for launch in trials[0] for x in launch.tensors})
        return [len([launch() for launch in launches]) * 1e-6 for launches in trials]

    read = []
    monkeypatch.setattr(type(gpu.hardware), "seconds", seconds)
    source = Built(lambda x: dense(dense(dense(x, 32), 32, 2), 32, 3), x=("float32", [24, 32]))
    [runner] = source.check(device=gpu, tolerance=1e-4)._variants[0].runners.values()
    matrices = {x.data_ptr() for x in runner.launches.weights.values() if x.ndim == 2}
    assert len(matrices) == 3
    assert matrices <= read[1]


def test_dynamic_sizes_are_autotuned_once_for_each_power_of_two(gpu, monkeypatch):
    tunings, fastest = [], Autotuner._fastest
    monkeypatch.setattr(Autotuner, "_fastest", lambda *x: tunings.append(x) or fastest(*x))
    source = Built(dense, x=("float16", ["n", 32]))
    calls = [{"n": n} for n in (0, 17, 20, 31, 17, 33)]
    assert libraries_in(source.check(*calls, device=gpu, tolerance=2e-3)) == [MATMUL]
    assert len(tunings) == 2


def test_a_kernels_trials_share_their_scratch(gpu, monkeypatch):
    addresses, fastest = [], Autotuner._fastest

    def spy(tuner, choices, trial):
        scratches = [work.tensors[-3] for work in trial.bound(choices.values())]
        addresses.extend(x.data_ptr() for x in scratches if len(x))
        return fastest(tuner, choices, trial)

    monkeypatch.setattr(Autotuner, "_fastest", spy)
    source = Built(lambda x: elementwise.apply(Op.tanh, dense(x)), x=("float32", [24, 32]))
    source.check(device=gpu, tolerance=1e-4)
    assert len(addresses) > len(set(addresses)) == 1


def test_our_kernel_stands_in_when_the_library_refuses(gpu, monkeypatch):
    def refuse(*_):
        raise RuntimeError

    assert check(gpu, dense, "float16", x=[24, 32]) == [MATMUL]
    monkeypatch.setattr(type(gpu.hardware), "library_step", refuse)
    assert check(gpu, dense, "float16", x=[24, 32]) == []
    assert check(gpu, dense, "float16", x=[16, 32]) == []


def test_a_saved_program_keeps_its_choice_and_inspect_lists_it(gpu, cli, save, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(gpu.target.interpreted)))
    w = np.eye(32, dtype=np.float16)
    path = save(parse("g (float16[32, 32] x) => (float16[32, 32] y) { y = MatMul(x, w) }", w=w))
    for option in ("--code", "--profile")[: 1 if gpu.target.interpreted else 2]:
        assert MATMUL in cli("inspect", path, "--device", "cuda", option).out
    program = planish.compile(path, "cuda")
    program.run({"x": w})
    program.save("model.planish")
    monkeypatch.setenv("PLANISH_CACHE", "empty")
    monkeypatch.setattr(Autotuner, "_fastest", None)
    loaded = planish.load("model.planish")
    np.testing.assert_array_equal(loaded.run({"x": w * 2})["y"], w * 2)
    assert libraries_in(loaded) == [MATMUL]


def test_pytorchs_switch_for_cudnn_may_change_after_the_choice(card):
    source = Built(lambda x: attending()(x, x, x), x=("float16", [1, 2, 64, 32]))
    program, feeds = source.check(device=card, tolerance=2e-3), source.feeds(1)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_close(program.run(feeds)["y0"], source.expected(feeds)[0], 2e-3)
    assert libraries_in(program) == [ATTENTION]


def test_dynamic_attention(gpu):
    source = Built(lambda x: attending()(x, x, x), x=("float16", ["b", 2, "n", 32]))
    calls = {"b": 2, "n": 5}, {"b": 1, "n": 65}, {"b": 1, "n": 70}
    assert libraries_in(source.check(*calls, device=gpu, tolerance=2e-3)) == [ATTENTION]
