"""Sizes that depend on a cache's length: their bounds on the host, and their values in a kernel."""

import itertools

import numpy as np
import pytest
import torch
from support.built import Built

from planish.backends.gpu import build
from planish.backends.gpu.codegen.writer import Writer
from planish.backends.gpu.job import KernelJob
from planish.backends.kernel import launches
from planish.executable.gpu.candidates import AHEAD, LENGTHS
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.scalar import Op
from planish.ops.core import elementwise
from planish.runtime.gpu.ranges import Ranges

P, T, N = (Symbol(name, False) for name in "ptn")
SIZES = [
    P * T * N - 3 * P,
    (P - T) * (T - 4),
    (P - 5) // 3,
    (P - 5) % 3,
    (P + N) // T,
    (N - P) // T,
    (N - P) % T,
    dims.minimum(P, 7 - T),
    dims.maximum(P - T, N) * -2,
    (P * (1 << 33)) // ((1 << 32) + 1),
]
CALLS = [{P: p, T: t, N: 2} for p, t in itertools.product(range(9), range(6))]


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_every_value_is_within_the_bounds(size):
    ranges, values = Ranges(CALLS[7], {P: 8, T: 5}), [dims.evaluate(size, x) for x in CALLS]
    assert ranges.least(size) <= min(values) <= max(values) <= ranges.most(size)
    assert Ranges(CALLS[7]).least(size) == Ranges(CALLS[7]).most(size) == values[7]


def test_a_kernel_works_them_out_as_the_host_does(gpu):
    [node] = Built(lambda x: elementwise.apply(Op.neg, x), x=("int32", [len(SIZES)])).kernels()
    writer = Writer(KernelJob(launches(node)[0].kernel, gpu.target, False, (P, T)))
    for place, size in enumerate(SIZES):
        writer.wait_for_memory()
        writer.body.do("tl.store(buffer0 + {}, {})", place, writer.size(size))
    routine = writer.finish(1, warps=1)
    [image] = [b""] if gpu.target.interpreted else build.compile_all([routine.source], gpu.target)
    launch, out = gpu.hardware.load(routine, image), gpu.upload(np.zeros(len(SIZES), np.int32))
    for sizes in CALLS[::5]:
        lengths = gpu.upload(np.int64([sizes[P], sizes[T]]))
        known = {N: sizes[N], LENGTHS: lengths.data_ptr(), AHEAD: 0}
        unused = [torch.empty_like(out)] * 4
        launch(1, [out, *unused], [dims.evaluate(x, known) for x in routine.sizes])
        assert out.tolist() == [dims.evaluate(size, sizes) for size in SIZES]
