"""Time quantised models on a GPU, beside their float16 originals.

    python benchmarks/gpu/low_precision.py [CASE ...] [--json FILE]

A case is MODEL:SIZES:SCHEME, such as bert-large:32x128:fp8, which `planish.quantize` makes from the
float16 model. If it ends in :float32, it is made from the float32 model instead, and both are run
with precision="float16". The model `matmul` has sizes ROWSxDEPTHxCOLUMNS and blocked weights, and
its time is that of one product. An error is ‖result - exact‖ / ‖exact‖, where exact is PyTorch in
float32: of the original model, or for `matmul` of the dequantised weights.
"""

import argparse
import copy
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import torch
from measuring import TURNS, AsFunction, at_two_addresses, converted, error, holding_gpu, turn
from onnx import helper, numpy_helper

import planish

CASES = ["bert-large:32x128:fp8", "bert-large:32x128:int8", "bert-base:32x128:fp8:float32"]
CASES += ["resnet50:32:int8", "matmul:1x4096x14336:int4", "matmul:1x14336x4096:int4"]
CASES += ["matmul:1x4096x14336:fp4", "matmul:16x4096x14336:int4"]
MATRICES = 8
"""At 4096x14336 in int4, together they are five times the size of an H100's L2 cache."""
PRODUCTS = 64
"""In one call, which takes the matrices in turn."""
BLOCK = 32


def running(model, **options):
    return AsFunction(planish.compile(model, device="cuda", **options))


def network(name, sizes, scheme, dtype, folder):
    """Return what makes each engine, the inputs, and the exact result."""
    from models import MODELS, export

    with torch.device("cuda"):
        model = MODELS[name](*sizes)
        calibration = converted(MODELS[name](*sizes).inputs, dtype)
    model.module.to(dtype)
    model.inputs = converted(model.inputs, dtype)
    want = copy.deepcopy(model.module).float()(*converted(model.inputs, torch.float32).values())
    original, quantized = folder / "original.onnx", folder / "quantized.onnx"
    export(model, original, dynamic=False)
    arrays = {name: x.cpu().numpy() for name, x in calibration.items()}
    options = {
        "calibration": arrays,
        "method": "minmax",
        "device": "cuda",
        "max_error": float("inf"),
    }
    planish.quantize(original, quantized, to=scheme, **options)
    make = partial(running, precision="float16" if dtype is torch.float32 else None)
    makers = {"float16": partial(make, original), scheme: partial(make, quantized)}
    makers |= {"float32": partial(running, original)} if dtype is torch.float32 else {}
    return makers, [*model.inputs.values()], want


def matmuls(rows, depth, columns, scheme):
    """int4 has zero points, as `planish.quantize` writes it."""
    dtype = {"int4": ml_dtypes.uint4, "fp4": ml_dtypes.float4_e2m1fn}[scheme]
    levels = torch.tensor(np.arange(16, dtype=np.uint8).view(dtype).astype(np.float32)).cuda()
    draw = partial(torch.randint, 16, dtype=torch.uint8, device="cuda")
    decoding, packed, weights = [], {}, []
    for n in range(MATRICES):
        codes, zeros = draw((depth, columns)), draw((depth // BLOCK, columns)) * (scheme == "int4")
        scales = ((torch.rand(zeros.shape, device="cuda") + 1) / 512).half()
        steps = levels[codes.int()] - zeros.repeat_interleave(BLOCK, 0)
        weights.append(steps * scales.repeat_interleave(BLOCK, 0))
        given = {f"codes{n}": codes.cpu().numpy().view(dtype), f"scales{n}": scales.cpu().numpy()}
        given |= {f"zeros{n}": zeros.cpu().numpy().view(dtype)} if scheme == "int4" else {}
        packed |= given
        node = helper.make_node("DequantizeLinear", given, [f"w{n}"], axis=0, block_size=BLOCK)
        decoding.append(node)
    x = torch.randn(PRODUCTS * rows, depth, device="cuda").half()
    halves = [weight.half() for weight in weights]
    plain = {f"w{n}": weight.cpu().numpy() for n, weight in enumerate(halves)}
    makers = {
        "float16": partial(running, _matmul_model(x, columns, [], plain)),
        "torch float16": partial(_replayed, [weight.T.contiguous().T for weight in halves], x),
        scheme: partial(running, _matmul_model(x, columns, decoding, packed)),
    }
    return makers, [x], _in_turn(weights, x.float())


def _in_turn(weights, x):
    return torch.cat([part @ weights[n % MATRICES] for n, part in enumerate(x.chunk(PRODUCTS))])


def _replayed(weights, example):
    """PyTorch's products, with the weights laid out as in `nn.Linear`, in one CUDA graph."""
    x, graph = example.clone(), torch.cuda.CUDAGraph()
    _in_turn(weights, x)
    with torch.cuda.graph(graph):
        result = _in_turn(weights, x)

    def call(given):
        x.copy_(given)
        graph.replay()
        return result

    return call


def _matmul_model(x, columns, decoding, constants):
    parts, results = ([f"{name}{n}" for n in range(PRODUCTS)] for name in "xy")
    nodes = [*decoding, helper.make_node("Split", ["x"], parts, num_outputs=PRODUCTS)]
    for n, (part, result) in enumerate(zip(parts, results, strict=True)):
        nodes.append(helper.make_node("MatMul", [part, f"w{n % MATRICES}"], [result]))
    nodes.append(helper.make_node("Concat", results, ["output"], axis=0))
    ports = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, [len(x), width])]
        for name, width in (("x", x.shape[1]), ("output", columns))
    )
    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "matmuls", *ports, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])


@torch.no_grad()
def measure(case, folder):
    name, sizes, scheme, dtype = (*case.split(":"), "float16")[:4]
    sizes, own = [*map(int, sizes.split("x"))], Path(tempfile.mkdtemp(dir=folder))
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    with holding_gpu(alone=False):
        os.environ["PLANISH_CACHE"] = str(own / "cache")
        if name == "matmul":
            makers, inputs, want = matmuls(*sizes, scheme)
        else:
            makers, inputs, want = network(name, sizes, scheme, getattr(torch, dtype), own)
        engines = {label: make() for label, make in makers.items()}
    input_sets, figures = at_two_addresses(inputs), {}
    with holding_gpu(alone=True):
        turns = [{x: turn(engines[x], input_sets) for x in engines} for _ in range(TURNS)]
        for label, engine in engines.items():
            seconds = statistics.median(each for times in turns for each in times[label])
            figures[label] = {
                "ms": seconds * 1000 / (PRODUCTS if name == "matmul" else 1),
                "error": float(error(engine(*inputs), want)),
            }
    fastest = min(each["ms"] for label, each in figures.items() if label != scheme)
    return {"case": case, "speed_up": fastest / figures[scheme]["ms"], "engines": figures}


def attempt(case, folder):
    try:
        result = measure(case, folder)
    except Exception:
        result = {"case": case, "engines": {}, "failure": traceback.format_exc()}
    cells = (f"{k} {x['ms']:.4f} ms (error {x['error']:.1e})" for k, x in result["engines"].items())
    print(
        case, *cells, result.get("failure") or f"{result['speed_up']:.2f}x", sep=" | ", flush=True
    )
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--json", type=Path, default=Path("low_precision.json"))
    arguments = parser.parse_args()
    spawning = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(len(arguments.cases), spawning, max_tasks_per_child=1) as pool,
    ):
        results = list(pool.map(partial(attempt, folder=Path(folder)), arguments.cases))
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    arguments.json.write_text(json.dumps(machine | {"results": results}, indent=1))
    return 1 if any("failure" in result for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
