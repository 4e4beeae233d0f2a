"""Measures how fast a device can compute and read, with generated code."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from planish.backends.cpu.codegen.llvm import I64, PTR, Module, Type, constant
from planish.backends.cpu.codegen.objects import compile_function
from planish.data.feeds.graphs import all_nodes
from planish.executable.cpu import abi
from planish.executable.cpu.target import Target
from planish.executable.guards import Guards
from planish.ir import dims
from planish.ir.dtypes import DType
from planish.ir.graph import Compute, Graph
from planish.ir.reductions import Dot, reductions_in
from planish.ir.scalar import Op
from planish.jit.devices import backend_for
from planish.ops.builder import Builder, Tensor
from planish.ops.core.linear import matmul
from planish.ops.core.reduction import reduce
from planish.ops.core.views import transpose
from planish.ops.quant.integer_matmul import Codes
from planish.runtime.cpu.device import CpuDevice
from planish.runtime.cpu.loader import load
from planish.runtime.device import Device
from planish.runtime.variant import Variant
from planish.runtime.weights import prepare
from planish.tools.inspection.profile import Cost, profile

_STREAM_SHAPE = (1 << 14, 1 << 12)
"""256 MiB of float32, to be well past the caches."""
_MATRIX_SIDE = 4096
_FMA_STEPS = 1 << 17
_BURSTS = 300


@dataclass(frozen=True)
class Limits:
    operations_per_second: float
    bytes_per_second: float

    def share(self, cost: Cost) -> tuple[float, str]:
        """Return how near a kernel comes to the limit that bounds it, and which that is."""
        computing = cost.operations / self.operations_per_second
        moving = cost.bytes / self.bytes_per_second
        return max(computing, moving) / cost.seconds, "compute" if computing > moving else "memory"


def measure_limits(device: Device, graph: Graph) -> Limits:
    """A GPU's peak is that of a large matmul, in the type that most of the graph's have."""
    builder = Builder()
    rows = builder.input("x", DType.float32, _STREAM_SHAPE)
    stream = _cost_of(reduce(Op.add, rows, [1], keep=False), device)
    if isinstance(device, CpuDevice):
        return Limits(_fma_peak(device), stream.bytes / stream.seconds)
    matrix = Builder().input("x", _usual_precision(graph), [_MATRIX_SIDE] * 2)
    other = transpose(matrix, [1, 0])
    if matrix.dtype.is_integer:
        matrix, other = Codes(matrix).steps, Codes(other).steps
    cost = _cost_of(matmul(matrix, other), device)
    return Limits(cost.operations / cost.seconds, stream.bytes / stream.seconds)


def _usual_precision(graph: Graph) -> DType:
    kernels = (node for node in all_nodes(graph) if isinstance(node, Compute))
    used = [r.precision for n in kernels for r in reductions_in(*n.terms) if isinstance(r, Dot)]
    return max(used, key=used.count, default=DType.float32)


def _cost_of(result: Tensor, device: Device) -> Cost:
    """Return the cost of the longest kernel."""
    graph = result.graph.finish([result])
    executable = backend_for(device).build(graph, Guards())
    feeds = {x.name: np.ones([*map(dims.estimate, x.shape)], x.dtype.numpy) for x in graph.inputs}
    costs = profile(Variant(executable, device, prepare(executable, device)), feeds).costs
    return max(costs.values(), key=lambda cost: cost.seconds)


def _fma_peak(device: CpuDevice) -> float:
    """All threads run at once, in bursts so short that other work on the machine spoils few."""
    target = device.target
    source, operations_per_step = _fma_loop(target)
    image, offset = compile_function(source, target)
    loop = load(image).function(offset, 2, releases_gil=True)

    def rate(_: int) -> float:
        numbers = np.ones(target.registers * target.lanes(), np.float32)
        marks, data = [time.perf_counter()], numbers.ctypes.data
        for _ in range(_BURSTS):
            loop(data, _FMA_STEPS)
            marks.append(time.perf_counter())
        return _FMA_STEPS * operations_per_step / float(np.median(np.diff(marks)))

    with ThreadPoolExecutor(device.threads) as pool:
        return sum(pool.map(rate, range(device.threads)))


def _fma_loop(target: Target) -> tuple[str, int]:
    """Return `void kernel(numbers, steps)`, whose chains of multiply-adds fill the registers."""
    module, vector, chains = Module(), Type("float", target.lanes()), target.registers - 2
    with module.function(abi.KERNEL_NAME, PTR, I64) as (top, (numbers, steps)):
        places = [top.offset(numbers, chain * target.vector_bytes) for chain in range(chains)]
        totals = [top.variable(top.load(vector, place)) for place in places]
        half = constant(0.5, vector)
        with top.loop(0, steps) as (body, _):
            for total in totals:
                total.set(body, body.fma(total.get(body), half, half))
        for total, place in zip(totals, places, strict=True):
            top.store(total.get(top), place)
    return str(module), 2 * chains * target.lanes()
