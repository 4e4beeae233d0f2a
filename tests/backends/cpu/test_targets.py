"""The same kernels for other instruction sets: run here where they can be, else emulated."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from fuzz import graphs
from support import integer_models, quantized_weights
from support.built import Built
from support.kernels import MODELS, dense

from planish.errors import DeviceError, ExecutionError, InputError
from planish.executable.cpu.target import Target, host_target, named_target
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ops.core import elementwise, indexing, views
from planish.runtime.cpu.device import CpuDevice

LEVELS = ["x86-64", "sandybridge", "x86-64-v3", "x86-64-v4"]
INTEGER_LEVELS = ["x86-64-v2", "alderlake", "cascadelake", "sapphirerapids"]
INTEGER_LEVELS += ["neoverse-n1", "neoverse-v1"]
"""These differ from the others only in their integer units."""


@pytest.mark.parametrize("device", [*LEVELS, "aarch64", *INTEGER_LEVELS], indirect=True)
@pytest.mark.parametrize("name", integer_models.MODELS)
def test_integer_matmuls_are_exact(device, name):
    source, calls = integer_models.MODELS[name]
    source.check(*calls, device=device, tolerance=0)


@pytest.mark.parametrize("name", ["int4", "uint4 with a short last block", "NF4"])
def test_quantised_weights(device, name):
    quantized_weights.check(quantized_weights.MATMULS[name][0], device, 2, 19)


@pytest.mark.parametrize("name", MODELS)
def test_models(device, name):
    source, calls = MODELS[name]
    source.check(*calls, device=device, tolerance=3e-5)


@pytest.mark.parametrize("seed", range(2000, 2008))
def test_random_graphs(device, seed):
    graphs.check(seed, device)


def test_sixteen_lanes_as_lowered_for_narrower_vectors():
    wide, narrow = named_target("x86-64-v4"), named_target("x86-64-v3")
    base = narrow if narrow.runs_here else host_target()
    target = Target(base.triple, base.cpu, base.features, wide.vector_bytes, wide.registers, True)
    source, calls = MODELS["network"]
    source.check(*calls, device=CpuDevice(2, target), tolerance=3e-5)


def test_float16_converts_exactly(device):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        ties = np.concatenate([exact[:-1] / 2 + exact[1:] / 2, np.float32([65520, 1e9, 1e-30])])
        singles = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
        rounded = singles.astype(np.float16)
    source = Built(
        lambda a, b: [elementwise.cast(a, DType.float32), elementwise.cast(b, DType.float16)],
        a=("float16", ["m"]),
        b=["n"],
    )
    results = source.program(device).run({"a": halves, "b": singles})
    for got, want in zip(results.values(), (exact, rounded), strict=True):
        is_number = ~np.isnan(want)
        assert got[is_number].tobytes() == want[is_number].tobytes()
        assert np.isnan(got[~is_number]).all()


def test_float16_weights(device):
    source = Built(lambda x: dense(x, 50), x=("float16", ["n", 70]))
    source.check({"n": 9}, device=device, tolerance=2e-3)


@pytest.mark.parametrize("width", [2, 3])
def test_a_partial_vector_of_short_rows_is_not_read_whole(device, width):
    def layer(x):
        return x.graph.map(x.shape, x.dtype, lambda row, at: x[row, at] + expr.as_expr(at, x.dtype))

    Built(layer, x=[33, width]).check(device=device)


def test_a_last_lone_lane_is_stored_at_its_own_size(device):
    source = Built(lambda x: dense(x, 129), x=(ml_dtypes.bfloat16, [5, 8]))
    source.check(device=device, tolerance=1e-2)


def test_tiny_matrices_in_two_lanes():
    source = Built(lambda x: views.transpose(x, [0, 2, 1]), x=("float64", ["n", 4, 3]))
    source.check({"n": 5}, device=CpuDevice(1, replace(host_target(), vector_bytes=16)))


def test_bad_index_is_reported(device):
    program = Built(lambda x, at: indexing.gather(x, at, 0), x=[5], at=("int64", [19]))
    with pytest.raises(ExecutionError):
        program.program(device).run({"x": np.zeros(5, np.float32), "at": np.arange(19)})


def test_foreign_code_is_never_run():
    foreign = named_target("aarch64" if host_target().triple.startswith("x86") else "x86-64")
    source, _ = MODELS["matmul"]
    program = source.program(CpuDevice(1, foreign))
    with pytest.raises(DeviceError, match="cannot run code for"):
        program.run(source.feeds(n=2))


def test_a_target_runs_only_with_all_its_features():
    host = host_target()
    assert host.runs_here
    assert not Target.describe(host.triple, host.cpu, f"{host.features},+new").runs_here


@pytest.mark.parametrize(
    ("name", "lanes"),
    [("haswell", 8), ("znver4", 16), ("x86_64-pc-linux-gnu", 4), ("aarch64-linux-gnu", 4)],
)
def test_names(name, lanes):
    assert named_target(name).lanes() == lanes


@pytest.mark.parametrize("name", ["", "pentium", "riscv64-linux-gnu", "arm64-apple-darwin"])
def test_unknown_names(name):
    with pytest.raises(InputError, match="unknown target"):
        named_target(name)
