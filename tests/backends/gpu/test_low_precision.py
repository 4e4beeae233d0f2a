"""Matmuls of 8-bit codes, and of packed weights, and the conversions around them."""

import re

import ml_dtypes
import numpy as np
import pytest
from support import integer_models
from support.arrays import noise
from support.built import Built, assert_close, weight
from support.onnx_models import make_model
from support.onnx_text import read
from support.quantized_weights import MATMULS, codes

import planish
from planish.backends.gpu import backend, build, lowering
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.schedules import candidates_for, gemv
from planish.executable.gpu.target import H100, Target
from planish.ir.dtypes import FLOAT8, DType
from planish.ir.evaluator import evaluate
from planish.ir.graph import Segment
from planish.ir.reductions import anchor_of
from planish.ir.scalar import Op
from planish.jit.compiler import compile_source
from planish.numerics.precision import Precision
from planish.ops.core import elementwise, linear, reduction, views
from planish.ops.nn import activations
from planish.ops.quant import integer_matmul
from planish.ops.quant.integer_matmul import Codes
from planish.ops.quant.quantization import dequantize, quantize
from planish.rewrite.driver import optimise
from planish.tools.inspection.profile import profile

MI300 = Target("hip", "gfx942", warp_size=64, processors=304, shared_bytes=64 << 10)
E4M3, E4M3_FNUZ, E5M2, _ = FLOAT8
QUICK_MATMULS = (
    "uint4 with a short last block",
    "int8 in a Gemm",
    "FP4 in blocks that span columns",
)


def skip_in_interpreter(gpu, condition):
    if gpu.hardware.target.interpreted and condition:
        pytest.skip("slow without a GPU")


def rounded(x, dtype, scale):
    scale, zero = x.graph.constant(scale, x.dtype), x.graph.constant(0, dtype)
    return dequantize(quantize(x, scale, zero, dtype), scale, zero)


def by_channel(x, dtype, *shape, axis=1, seed=0):
    """Weights as tools write them, with a zero point for each channel."""
    levels = np.random.default_rng(seed).integers(-14, 15, shape).astype(dtype.numpy)
    scales = (2.0 ** -(6 + np.arange(shape[axis]) % 3)).astype(x.dtype.numpy)
    zeros = x.graph.constant(np.zeros(shape[axis], dtype.numpy))
    return dequantize(x.graph.weight(levels), x.graph.weight(scales), zeros, axis=axis)


def in_blocks(x, dtype, depth, width, seed=0):
    scales = x.graph.weight(noise(depth // 32, width).astype(x.dtype.numpy) / 64)
    zeros = x.graph.weight(codes(dtype.numpy, depth // 32, width)) if dtype.is_integer else None
    levels = x.graph.weight(np.roll(codes(dtype.numpy, depth, width), seed))
    return dequantize(levels, scales, zeros, axis=0, block_size=32)


def dense(x, dtype, width=64, scale=1 / 8, seed=0):
    signed = DType.int8 if dtype is DType.uint8 else dtype
    weights = by_channel(x, signed, x.shape[-1], width, seed=seed)
    matmul = linear.matmul(rounded(x, dtype, scale), weights)
    return elementwise.apply(Op.add, matmul, weight(x, width, seed=seed))


def convolution(x, dtype):
    weights = by_channel(x, dtype, 64, x.shape[1], 3, 3, axis=0)
    return linear.conv(rounded(x, dtype, 1 / 8), weights, integer_models.windows(3, pad=1))


def encoder(x, dtype, layers):
    """Each layer has scales of its own."""
    length, width = x.shape

    def norm(y):
        y = elementwise.cast(reduction.standardize(y, [1], 1e-5), y.dtype)
        y = elementwise.apply(Op.mul, y, weight(y, width))
        return elementwise.apply(Op.add, y, weight(y, width, seed=2))

    for layer in range(layers):
        scale = 0.03 + layer / 1000
        q, k, v = (
            views.transpose(views.reshape(y, [length, 2, width // 2]), [1, 0, 2])
            for y in (dense(x, dtype, width, scale, seed) for seed in range(3))
        )
        scores = reduction.softmax(linear.matmul(q, views.transpose(k, [0, 2, 1])), [2])
        mixed = views.reshape(views.transpose(linear.matmul(scores, v), [1, 0, 2]), x.shape)
        x = norm(elementwise.apply(Op.add, x, dense(mixed, dtype, width, scale)))
        inner = activations.activate(activations.gelu, dense(x, dtype, 2 * width, scale))
        x = norm(elementwise.apply(Op.add, x, dense(inner, dtype, width, scale)))
    return x


def gate(x, dtype=DType.uint4):
    a, b = (linear.matmul(x, in_blocks(x, dtype, x.shape[-1], 40, seed)) for seed in (0, 1))
    return elementwise.apply(Op.mul, elementwise.apply(Op.tanh, a), b)


def launches_of(source, precision=None):
    precision = precision and Precision.named(precision, activations=True)
    graph = optimise(source.build()[0], backend.GpuBackend(H100).pipeline(precision))
    [segment] = (x for x in graph.nodes if isinstance(x, Segment) and not x.prepares)
    return lowering.lowered(segment)


def precisions(launches):
    anchors = (anchor_of(launch.kernel.body) for launch in launches)
    return [None if anchor is None else anchor.precision for anchor in anchors]


@pytest.mark.parametrize("name", integer_models.MODELS)
def test_integer_matmuls_are_exact(gpu, name):
    skip_in_interpreter(gpu, name == "matmuls")
    source, calls = integer_models.MODELS[name]
    source.check(*calls[-1 if gpu.hardware.target.interpreted else 0 :], device=gpu)


def test_every_integer_candidate_is_exact(check_every_candidate):
    def matmul(x):
        right = (
            x.graph.weight(integer_models.codes(np.uint8, *shape)) for shape in ([800, 40], [40])
        )
        return integer_matmul.matmul(Codes(x, x.graph.constant(77, x.dtype)), Codes(*right))

    source = Built(matmul, x=("uint8", ["n", 800]))
    assert check_every_candidate(source, integer_models.feeds(source, n=9), tolerance=0) > 3


@pytest.mark.parametrize("dtype", [DType.int8, E4M3])
def test_every_candidate_of_a_large_matmul(card, check_every_candidate, dtype):
    source = Built(lambda x: [rounded(dense(x, dtype, 1040), dtype, 1)], x=[2000, 400])
    assert check_every_candidate(source, tolerance=0.07 * dtype.is_float) > 1


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_matmuls(gpu, dtype):
    skip_in_interpreter(gpu, dtype is not E4M3)

    def both(x, image):
        return [dense(x, dtype, 70), convolution(image, dtype)]

    source = Built(both, x=["n", 100], image=[1, 32, 5, "n"])
    assert [p for p in precisions(launches_of(source)) if p] == [dtype] * 2
    source.check({"n": 7}, device=gpu, tolerance=1e-3)


def test_float8_of_two_kinds(gpu):
    def mixed(x):
        return linear.matmul(rounded(x, E5M2, 0.3), by_channel(x, E4M3, 64, 40))

    Built(mixed, x=[20, 64]).check(device=gpu)


def test_a_long_float8_sum_does_not_drift(card, check_every_candidate):
    """With no term to cancel another, tensor cores alone would lose several percent."""

    def matmul(x, y):
        return linear.matmul(elementwise.cast(x, DType.float32), elementwise.cast(y, DType.float32))

    source = Built(matmul, x=(E4M3.numpy, [256, 4096]), y=(E4M3.numpy, [4096, 256]))
    feeds = {x.name: np.abs(noise(*x.shape)).astype(x.dtype) for x in source.inputs}
    assert precisions(launches_of(source))[-1] is E4M3
    check_every_candidate(source, feeds, tolerance=3e-3)


@pytest.mark.parametrize("scales", ["float32", "float16"])
@pytest.mark.parametrize("dtype", [DType.int8, DType.uint8, E4M3, E5M2])
def test_quantising_is_exact(gpu, dtype, scales):
    def quantised_by(x):
        zero = x.graph.constant(3 * dtype.is_integer, dtype)
        steps = [x.graph.constant(scale, x.dtype) for scale in (0.1, 0.037, 7)]
        made = [quantize(x, step, zero, dtype) for step in steps]
        return [*made, dequantize(made[0], steps[1], zero)]

    every = np.arange(0, 1 << 16, 61 if gpu.hardware.target.interpreted else 1)
    ties = np.float32([[0.1], [0.037], [7]]) * np.arange(-300, 300, 0.5, np.float32)
    near = [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]
    ends = [np.inf, -np.inf, -0.0, 3e38, -1e-45]
    with np.errstate(all="ignore"):
        x = np.concatenate([np.uint16(every).view(np.float16), *near, ends], None).astype(scales)
    source = Built(quantised_by, x=(scales, [len(x)]))
    results = source.program(gpu).run({"x": x}).values()
    for got, want in zip(results, source.expected({"x": x}), strict=True):
        got, want = np.float32(got), np.float32(want)
        np.testing.assert_array_equal(got, want)
        assert (np.signbit(got) == np.signbit(want))[want == 0].all()


@pytest.mark.parametrize("dtype", [DType.int8, DType.uint8, E4M3])
@pytest.mark.parametrize(("floats", "precision"), [("float16", None), ("float32", "float16")])
def test_an_encoder_layer_is_seven_kernels(dtype, floats, precision):
    source = Built(lambda x: encoder(x, dtype, 3), x=(floats, ["n", 64]))
    launches, matmul = launches_of(source, precision), dtype if dtype is E4M3 else DType.int8
    layer = [matmul, DType.float16, matmul, None, matmul, matmul, None]
    assert precisions(launches) == [None, *layer * 3]
    # The last matmul's result is not quantised again, so it may round less often.
    assert [x.kernel for x in launches[8:13]] == [x.kernel for x in launches[15:20]]


@pytest.mark.parametrize("dtype", [DType.int8, E4M3])
def test_an_encoder_is_right(gpu, dtype):
    """A code that rounds the other way changes its row, so most rows are what counts."""
    skip_in_interpreter(gpu, dtype is E4M3)
    source = Built(lambda x: encoder(x, dtype, 2), x=[6, 32])
    feeds, program = source.feeds(), source.program(gpu)
    for _ in range(2):  # The second call replays the first, in the arena.
        errors = np.abs(program.run(feeds)["y0"] - source.expected(feeds)[0])
        assert np.median(errors) < (1e-5 if dtype.is_integer else 0.05)


@pytest.mark.parametrize("name", MATMULS)
def test_packed_weights(gpu, monkeypatch, name):
    skip_in_interpreter(gpu, name not in QUICK_MATMULS)
    source = read(MATMULS[name][0])
    [port] = source.inputs
    for which, rows in ((0, 1), (-1, 19)):  # One row to a program, and tiles.
        monkeypatch.setattr(
            backend, "candidates_for", lambda job, n=which: [candidates_for(job)[n]]
        )
        program, x = compile_source(source, gpu), noise(rows, port.shape[1]).astype(port.dtype)
        [want] = evaluate(source.build(None)[0], [x])
        assert_close(program.run({"x": x})["y"], want, 1e-5 if x.itemsize == 4 else 2e-3)
    [words] = (x for x in program._variants[0].weights if x.dtype is DType.uint32)
    assert words.size * 32 <= MATMULS[name][1] * (x.shape[1] + 64) * want.shape[1]


@pytest.mark.parametrize(
    ("dtype", "floats", "rows"),
    [
        (DType.uint4, "float16", "n"),
        (DType.uint4, ml_dtypes.bfloat16, "n"),
        (DType.float4_e2m1fn, "float16", 17),
        (DType.int4, "float32", 1),
    ],
)
def test_every_candidate_of_a_packed_gate(gpu, check_every_candidate, dtype, floats, rows):
    skip_in_interpreter(gpu, rows == "n")
    source = Built(lambda x: gate(x, dtype), x=(floats, [rows, 160]))
    assert len(launches_of(source)) == 1
    tolerance = {"float32": 1e-5, "float16": 4e-3}.get(floats, 3e-2)
    check_every_candidate(source, {"n": 3}, tolerance=tolerance)


@pytest.mark.parametrize("floats", ["float32", "float16"])
@pytest.mark.parametrize("loads_ahead", [False, True])
def test_a_packed_gemv_of_several_steps(gpu, monkeypatch, floats, loads_ahead):
    monkeypatch.setattr(gemv, "_TILINGS", [gemv.Tiling(16, 2, 1, loads_ahead)] * 3)
    source = Built(lambda x: gate(x, DType.uint4), x=(floats, [1, 160]))
    program = source.check(device=gpu, tolerance=1e-5 if floats == "float32" else 4e-3)
    [runner] = program._variants[0].runners.values()
    assert "tl.uint64" in runner.code.listing()[0], "the vector is read an element at a time"


@pytest.mark.parametrize(
    ("scale", "narrow"), [(0.01, "float16"), (1e4, "float32"), (1e-7, "float32")]
)
def test_precision_narrows_packed_weights_that_suit_it(scale, narrow):
    def matmul(x):
        levels = x.graph.weight(codes(ml_dtypes.int4, 64, 40))
        scales = x.graph.weight(np.full(40, scale, np.float32))
        return linear.matmul(x, dequantize(levels, scales))

    assert precisions(launches_of(Built(matmul, x=[20, 64]), "float16"))[-1] is DType[narrow]


@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_a_quantised_file_runs_as_on_the_cpu_and_can_be_saved(gpu, monkeypatch, tmp_path, scheme):
    skip_in_interpreter(gpu, scheme != "int8")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(gpu.hardware.target.interpreted)))
    nodes = "  ".join(f"p{n} = MatMul(x{n}, w)  x{n + 1} = Add(p{n}, x{n})" for n in range(3))
    feeds, path = {"x0": noise(20, 64)}, tmp_path / "model.onnx"
    original = make_model(f"{nodes}  y = Relu(x3)", feeds, 21, w=noise(64, 64) / 8)
    planish.quantize(original, path, to=scheme, calibration=feeds, method="minmax")
    planish.compile(path, "cuda").save(tmp_path / "model.planish")
    got = planish.load(tmp_path / "model.planish").run(feeds)["y"]
    want = planish.compile(path).run(feeds)["y"]
    assert np.median(np.abs(got - want)[want > 0]) < (1e-2 if scheme == "fp8" else 1e-5)


def test_a_kernel_that_makes_a_copy_too_is_timed_for_both(gpu):
    def both(x):
        y = elementwise.apply(Op.exp, x)
        return [y, quantize(y, x.graph.constant(0.1, x.dtype), None, DType.int8)]

    source = Built(both, x=[3, 40])
    assert len(launches_of(source)) == 1
    [variant] = source.check(device=gpu)._variants
    assert [cost.seconds > 0 for cost in profile(variant, source.feeds()).costs.values()] == [
        True
    ] * 2


def assembly(source, target):
    [launch] = (x for x in launches_of(source) if anchor_of(x.kernel.body) is not None)
    candidates = [
        x for x in candidates_for(KernelJob(launch.kernel, target, wide=False)) if x.splits == 1
    ]
    kernel = build.compiled(candidates[-1].routines[0].source, target)
    assert kernel.metadata.shared <= target.shared_bytes
    return kernel.asm["ptx" if target is H100 else "amdgcn"]


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        (H100, DType.int8, r"wgmma.mma_async\S*s32.s8.s8"),
        (H100, E4M3, r"wgmma.mma_async\S*f32.e4m3.e4m3"),
        (H100, E4M3_FNUZ, r"wgmma.mma_async\S*f32.f16.f16"),
        (MI300, DType.int8, r"v_mfma_i32\S*i8"),
        (MI300, E4M3_FNUZ, r"v_mfma_f32\S*fp8_fp8"),
        (MI300, E4M3, r"v_mfma_f32\S*f16"),
    ],
    ids=lambda x: getattr(x, "arch", None),
)
def test_codes_use_matrix_instructions(target, dtype, instruction):
    assert re.search(instruction, assembly(Built(lambda x: dense(x, dtype), x=[64, 256]), target))
    if dtype.is_integer or dtype in target.float8:
        source = Built(lambda x: convolution(x, dtype), x=[1, 32, 8, 8])
        assert re.search(instruction, assembly(source, target))


@pytest.mark.parametrize(
    ("target", "instruction", "dtype"),
    [(H100, "wgmma", DType.uint4), (MI300, "v_mfma", DType.float4_e2m1fn)],
    ids=["sm_90", "gfx942"],
)
def test_packed_weights_compile(target, instruction, dtype):
    def matmul(rows):
        return Built(
            lambda x: linear.matmul(x, in_blocks(x, dtype, 64, 64)), x=("float16", [rows, 64])
        )

    assert instruction in assembly(matmul(64), target)
    assert instruction not in assembly(matmul(1), target)
