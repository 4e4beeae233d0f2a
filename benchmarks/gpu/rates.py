"""Time single attention and matmul kernels in bfloat16, beside NVIDIA's, in TFLOP/s.

    python benchmarks/gpu/rates.py

"planish" is what the autotuner picks, and "Triton only" what it picks with no library to call.
Exits with 1 if an error against float32 is over twice PyTorch's.
"""

import multiprocessing
import os
import sys
import tempfile
from functools import partial
from unittest import mock

import torch
from measuring import AsFunction, error, holding_gpu
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

import planish

ATTENTION = [((1, 24, 4608, 128), False), ((2, 10, 4096, 64), False)]
ATTENTION += [((1, 32, 8192, 128), True), ((1, 32, 4096, 64), True)]
WINDOW = (1, 32, 8192, 128), 1024
MATMULS = [(4608, 3072, 12288), (4608, 15360, 3072)]
_CALLS, _TURNS = 10, 5
_FOLDER = tempfile.TemporaryDirectory()


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def attention(shape, is_causal):
    function = partial(scaled_dot_product_attention, is_causal=is_causal)
    kinds = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    peers = {name: sdpa_kernel(kind)(function) for name, kind in kinds.items()}
    operations = 4 * torch.Size(shape).numel() * shape[2] / (1 + is_causal)
    name = "attention " + "x".join(map(str, shape)) + ", causal" * is_causal
    return name, *compare(function, [shape] * 3, peers, operations)


def windowed(shape, width):
    """Only the scores inside the window count as work."""
    length = shape[2]

    def function(q, k, v):
        at = torch.arange(length, device=q.device)
        mask = (at <= at[:, None]) & (at > at[:, None] - width)
        return scaled_dot_product_attention(q, k, v, mask)

    operations = 4 * torch.Size(shape).numel() * width * (1 - width / length / 2)
    name = f"attention {'x'.join(map(str, shape))}, window of {width}"
    return name, *compare(function, [shape] * 3, {"PyTorch": function}, operations)


def matmul(rows, depth, columns):
    shapes, operations = [(rows, depth), (columns, depth)], 2 * rows * depth * columns
    return f"matmul {rows}x{depth}x{columns}", *compare(
        linear, shapes, {"cuBLAS": linear}, operations
    )


@torch.no_grad()
def compare(function, shapes, peers, operations):
    """Return each engine's rate, and whether planish's results are right."""
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    exported = torch.export.export(Calling(function), tuple(inputs))
    ours = {"planish": compiled(exported)}
    with mock.patch("planish.backends.gpu.backend.library_candidates", return_value=[]):
        ours["Triton only"] = compiled(exported)
    engines = peers | ours
    with holding_gpu(alone=True):
        exact = function(*(x.float() for x in inputs))
        errors = {name: error(engine(*inputs), exact) for name, engine in engines.items()}
        turns = [{k: milliseconds(x, inputs) for k, x in engines.items()} for _ in range(_TURNS)]
    rates = {name: operations / min(turn[name] for turn in turns) / 1e9 for name in errors}
    return rates, all(errors[name] <= 2 * max(errors[peer] for peer in peers) for name in ours)


def compiled(exported):
    """With a cache of its own, in which it finds no other engine's program."""
    os.environ["PLANISH_CACHE"] = tempfile.mkdtemp(dir=_FOLDER.name)
    return AsFunction(planish.compile(exported, device="cuda"))


def milliseconds(function, inputs):
    """Calls are queued behind a first, so that the host's time is hidden."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function(*inputs)
    start.record()
    for _ in range(_CALLS):
        function(*inputs)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / _CALLS


def main():
    jobs = [*((attention, case) for case in ATTENTION), *((matmul, case) for case in MATMULS)]
    jobs.insert(len(ATTENTION), (windowed, WINDOW))
    with multiprocessing.get_context("spawn").Pool(len(jobs)) as pool:
        results = [x.get() for x in [pool.apply_async(*job) for job in jobs]]
        pool.close()
        pool.join()
    for name, rates, is_right in results:
        shown = (f"{engine} {rate:.0f}" for engine, rate in rates.items())
        print(name, *shown, "ok" if is_right else "FAILED", sep=" | ")
    return 0 if all(is_right for *_, is_right in results) else 1


if __name__ == "__main__":
    sys.exit(main())
