"""Every family of kernels compiles for NVIDIA and AMD, which needs no GPU."""

import re
import subprocess
import sys

import ml_dtypes
import pytest
import support.attention
from fuzz import gpu_kernels
from support.built import Built, weight
from support.caches import CONCAT
from support.forests import random_forest
from support.gpus import L4, MI300, T4
from support.masks import masked
from support.onnx_text import parse, read

from planish.backends.gpu import build
from planish.backends.gpu.backend import GpuBackend
from planish.backends.gpu.job import KernelJob
from planish.backends.gpu.schedules import candidates_for
from planish.backends.kernel import launches
from planish.executable.gpu.target import H100
from planish.ir import expr, scalar
from planish.ir.scalar import Op
from planish.ops.classical import trees
from planish.ops.core import elementwise, linear, ordering, reduction, scans, scatter, views
from planish.rewrite.driver import optimise
from planish.runtime.gpu.modules import opened

MATRIX_INSTRUCTIONS = {H100: "wgmma.mma_async", MI300: "v_mfma"}
on_each_target = pytest.mark.parametrize("target", [H100, MI300], ids=["sm_90", "gfx942"])


def assembly(function, target, dtype="float32", shape=("n", 512)):
    """Return that of each kernel's last candidate, which for a matmul uses split-K."""
    texts = []
    for node in Built(function, x=(dtype, shape)).kernels():
        for launch in launches(node):
            candidate = max(
                candidates_for(KernelJob(launch.kernel, target, wide=False)), key=lambda p: p.splits
            )
            for routine in candidate.routines:
                kernel = build.compiled(routine.source, target)
                assert kernel.metadata.shared <= target.shared_bytes
                texts.append(kernel.asm["amdgcn" if target is MI300 else "ptx"])
    return "\n".join(texts)


def dense(x):
    return linear.matmul(x, weight(x, 512, 64))


def convolution(x):
    return linear.conv(x, weight(x, 64, 64, 3), [linear.Window(3, before=1, after=1)])


def attention(x):
    return linear.matmul(reduction.softmax(linear.matmul(x, views.transpose(x, [1, 0])), [1]), x)


@on_each_target
@pytest.mark.parametrize(
    ("function", "dtype", "shape"),
    [
        (dense, "float16", ["n", 512]),
        (dense, ml_dtypes.bfloat16, ["n", 512]),
        (convolution, "float16", ["n", 64, 100]),
        (attention, "float16", ["n", 64]),
    ],
)
def test_matmuls_use_matrix_instructions(target, function, dtype, shape):
    assert MATRIX_INSTRUCTIONS[target] in assembly(function, target, dtype, shape)


@pytest.mark.parametrize("target", [L4, MI300], ids=["sm_89", "gfx942"])
def test_float32_attention_uses_no_tf32(target):
    assert not re.search("tf32|xf32", assembly(attention, target, shape=["n", 128]))


@pytest.mark.parametrize("target", [T4, L4, MI300], ids=["sm_75", "sm_89", "gfx942"])
@pytest.mark.parametrize("head", [256, 512])
def test_wide_heads_fit_in_little_shared_memory(target, head):
    inputs = dict.fromkeys("qkv", ("float16", [1, 512, 2, head]))
    [node] = Built(support.attention.attention, **inputs).kernels()
    candidates = candidates_for(KernelJob(launches(node)[0].kernel, target, wide=False))
    needs = [
        build.compiled(candidate.routines[0].source, target).metadata.shared
        for candidate in candidates
    ]
    assert max(needs) <= target.shared_bytes


@on_each_target
def test_depthwise_convolutions_compile(target):
    def depthwise(x):
        windows = [linear.Window(5, before=2, after=2)]
        y = linear.conv(views.transpose(x, [0, 2, 1]), weight(x, 96, 1, 5), windows, groups=96)
        return views.transpose(y, [0, 2, 1])

    [node] = Built(depthwise, x=("float16", [4, 1024, 96])).kernels()
    *_, sliding = candidates_for(KernelJob(launches(node)[0].kernel, target, wide=False))
    assert build.compiled(sliding.routines[0].source, target).kernel.startswith(b"\x7fELF")


@on_each_target
def test_persistent_matmuls_use_matrix_instructions(target, monkeypatch):
    monkeypatch.setattr("planish.backends.gpu.schedules.tilings._MOST_TUNED", None)
    [node] = Built(dense, x=("float16", [1 << 16, 512])).kernels()
    candidates = candidates_for(KernelJob(launches(node)[0].kernel, target, wide=False))
    persistent = next(
        candidate for candidate in candidates if "tl.range" in candidate.routines[0].source.text
    )
    code = build.compiled(persistent.routines[0].source, target).asm
    assert MATRIX_INSTRUCTIONS[target] in code["ptx" if target is H100 else "amdgcn"]


@on_each_target
def test_images_from_a_worker_open_as_kernels(target, monkeypatch):
    monkeypatch.setattr(build, "_SOURCES_PER_WORKER", 1)
    monkeypatch.setattr(build, "_cores", lambda: 2)
    monkeypatch.setattr(build, "_image", None)
    nodes = Built(lambda x: [dense(x), reduction.softmax(x, [1])], x=[4, 512]).kernels()
    candidates = [
        candidates_for(KernelJob(launches(node)[0].kernel, target, wide=False))[0] for node in nodes
    ]
    sources = [candidate.routines[0].source for candidate in candidates]
    for source, image in zip(sources, build.compile_all(sources, target), strict=True):
        kernel = opened(image, target)
        assert kernel.kernel.startswith(b"\x7fELF")
        assert kernel.metadata.shared == build.compiled(source, target).metadata.shared
        alone = opened(image, target, alone=True)
        assert target.shared_bytes / 2 < alone.metadata.shared <= target.shared_bytes


@pytest.mark.parametrize("target", [H100, T4, MI300], ids=["sm_90", "sm_75", "gfx942"])
def test_a_choice_among_fed_weights_is_loaded_in_vectors(target):
    def siblings(x, **weights):
        matmuls = [linear.matmul(x, views.transpose(w, [1, 0])) for w in weights.values()]
        return views.concat(matmuls, -1)

    source = Built(siblings, **dict.fromkeys("xqkv", ("float16", [128, 256])))
    graph = optimise(source.build()[0], GpuBackend(target).pipeline())
    [launch] = launches(graph.nodes[-1].nodes[0])
    candidate = candidates_for(KernelJob(launch.kernel, target, wide=False))[0]
    assert candidate.routines[0].source.text.count("tl.load(") == 2
    code = build.compiled(candidate.routines[0].source, target).asm
    assert not re.search(r"ld\.global\S*\.b16", code["amdgcn" if target is MI300 else "ptx"])


def test_descriptors_that_ptxas_miscompiles_are_noticed():
    wide = "or.b64 \t%rd10, %rd54, -9223371899415822336;\n"
    narrow = "add.s64 \t%rd30, %rd{}, -4611685949707911136;\n"
    assert build.misleads_ptxas(wide + narrow.format(54))
    assert not build.misleads_ptxas(wide + narrow.format(55))


def test_negations_that_ptxas_drops_are_noticed():
    def extreme(x):
        return reduction.reduce(Op.max, elementwise.apply(Op.neg, x), [1])

    assert build.misleads_ptxas(assembly(extreme, H100, "int32"))
    assert not build.misleads_ptxas("neg.s32 \t%r2, %r1;\nmax.s32 \t%r3, %r2, 0;")


def test_float32_uses_fmas_where_tf32_is_slow():
    text = assembly(dense, L4)
    assert "fma.rn.f32" in text
    assert not re.search(r"tf32|mma\.", text)


def test_division_root_and_maximum_are_exact():
    def three(x):
        peak = reduction.reduce(Op.max, x, [1])
        return elementwise.divide(x, elementwise.apply(Op.sqrt, peak))

    text = assembly(three, H100)
    assert all(name in text for name in ("div.rn.f32", "sqrt.rn.f32", "max.NaN.f32"))
    assert not re.search(r"approx|ftz|div\.full|max\.f32", text)


@on_each_target
def test_the_vendor_has_every_function(target):
    def all_of_them(a):
        unary = [*sorted(scalar.TRANSCENDENTALS - {Op.pow}), Op.floor, Op.ceil, Op.trunc, Op.rint]
        return sum(expr.apply(op, a) for op in unary) + sum(
            expr.apply(op, a, 1.5) for op in (Op.pow, Op.rem)
        )

    assert assembly(lambda x: elementwise.pointwise(all_of_them, x), target, shape=[32])


@pytest.mark.parametrize("seed", range(4))
def test_a_random_model_compiles(seed):
    gpu_kernels.check(seed)


@on_each_target
def test_the_other_families_compile(target):
    def others(x):
        order = ordering.argsort(x, 1, descending=False)
        return [
            elementwise.apply(Op.erf, reduction.standardize(x, [1], 1e-5)),
            scans.cumulative(Op.max, x, 1),
            ordering.suppress(
                x.graph, x.shape, lambda *i: x[i], lambda j, *i: x[i[0], j] < x[i] + 1, 9
            ),
            trees.predict(x, random_forest(3)),
            *(scatter.scatter(x, x, lambda *i: (i[0], order[i]), op) for op in (Op.add, Op.mul)),
        ]

    text = assembly(others, target, shape=["n", 600])
    assert ("griddepcontrol" in text) == (target is H100)
    assert "trap" not in text.replace("trap_", "")


@on_each_target
def test_kernels_that_read_a_length_on_the_device_compile(target):
    [code] = GpuBackend(target).build(*read(parse(CONCAT)).build(None), None).code.values()
    reading = [source for source in code.images if "length0" in source.text]
    assert any("return" in source.text for source in reading)
    assert all(opened(code.images[x], target).kernel.startswith(b"\x7fELF") for x in reading)


def test_a_compilers_worker_does_not_import_pytorch():
    script = "import sys, planish.backends.gpu.build; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_scan_of_a_mask_of_positions_takes_narrow_tiles(monkeypatch):
    """Triton 3.6 would write a wide one out element by element, and take many minutes."""
    texts = []

    def noted(self, sources):
        texts.extend(source.text for source in sources if "reduce_min" in source.text)
        return dict.fromkeys(sources, b"")

    monkeypatch.setattr(GpuBackend, "_images", noted)
    GpuBackend(H100).build(*masked("chunks", queries=8192, keys=8192).build())
    assert max(map(int, re.findall(r"arange\(0, (\d+)", "".join(texts)))) == 128
