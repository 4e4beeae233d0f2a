"""Every family of kernels compiles for each architecture, within its shared memory."""

import pytest
from support.built import Built, weight
from support.gpus import A100, B200, L4, MI300, RTX5090, T4
from support.masks import masked
from support.quantized_weights import codes

from planish.backends.gpu import backend, build
from planish.backends.gpu.schedules import candidates_for
from planish.executable.gpu.target import H100
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops.core import elementwise, linear, ordering, reduction, scans, scatter, views
from planish.ops.quant.quantization import dequantize, quantize


def dense(x):
    return elementwise.apply(Op.erf, linear.matmul(x, weight(x, 256, 64)))


def quantised(x, dtype):
    scale, zero = x.graph.constant(1 / 8, x.dtype), x.graph.constant(0, dtype)
    pair = quantize(x, scale, zero, dtype), x.graph.weight(codes(dtype.numpy, 256, 64))
    return linear.matmul(*(dequantize(each, scale, zero) for each in pair))


def packed(x):
    levels = x.graph.weight(codes(DType.int4.numpy, 256, 64))
    return linear.matmul(x, dequantize(levels, weight(x, 8, 64), None, axis=0, block_size=32))


def convolution(x, size):
    windows, planes = [linear.Window(3, before=1, after=1)], views.transpose(x, [0, 2, 1])
    y = linear.conv(planes, weight(x, 64, size, 3), windows, groups=64 // size)
    return views.transpose(y, [0, 2, 1])


def others(x):
    order = ordering.argsort(x, 1, descending=False)
    return [
        reduction.standardize(x, [1], 1e-5),
        scans.cumulative(Op.max, x, 1),
        scatter.scatter(x, x, lambda *i: (i[0], order[i]), Op.add),
    ]


FAMILIES = {
    "float32 matmul": Built(dense, x=[64, 256]),
    "bfloat16 matmul": Built(dense, x=("bfloat16", [4096, 256])),
    "int8 matmul": Built(lambda x: quantised(x, DType.int8), x=[64, 256]),
    "float8 matmul": Built(lambda x: quantised(x, DType.float8_e4m3fn), x=[64, 256]),
    "int4 matmul": Built(packed, x=("float16", [32, 256])),
    "int4 GEMV": Built(packed, x=("float16", [1, 256])),
    "grouped": Built(lambda x: convolution(x, 4), x=("float16", [1, 64, 64])),
    "depthwise": Built(lambda x: convolution(x, 1), x=("float16", [4, 1024, 64])),
    "causal": masked("causal", "float16", queries=1024, keys=1024, head=64),
    "float32 attention": masked("window", "float32", queries=32, keys=300, head=64),
    "decoding": masked("chunks", "bfloat16", queries=1, keys=600, heads=(4, 1), head=64),
    "others": Built(others, x=[4, 70]),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", [T4, A100, L4, H100, B200, RTX5090, MI300], ids=lambda x: x.arch)
def test_a_family_compiles(target, family, monkeypatch):
    """Of each kernel's candidates, the longest stands for them all, and one more for TMA."""

    def longest(job):
        candidates = sorted(candidates_for(job), key=lambda x: -len(x.routines[0].source.text))
        return candidates[:1] + [x for x in candidates[1:] if x.routines[0].matrices][:1]

    needs = []
    monkeypatch.setattr(backend, "candidates_for", longest)

    def compiled(self, sources):
        needs.extend(build.compiled(source, target).metadata.shared for source in sources)
        return dict.fromkeys(sources, b"")

    monkeypatch.setattr(backend.GpuBackend, "_images", compiled)
    backend.GpuBackend(target).build(*FAMILIES[family].build())
    assert max(needs) <= target.shared_bytes
