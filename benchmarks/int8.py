"""Race int8 models against ONNX Runtime, OpenVINO and planish's own float32 on the CPU.

    python benchmarks/int8.py [--threads N] [--target CPU]

MiniLM is the dynamically quantised file that its publisher gives. ResNet-50 is benchmarks/cpu.py's,
through `planish quantize`. `--target` holds planish, and it alone, to an older instruction set.
"""

import argparse
import os
import statistics
import tempfile
from itertools import chain
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from cpu import model_folder
from huggingface_hub import hf_hub_download

import planish
from planish.executable.cpu.target import named_target
from planish.frontends import read
from planish.jit.compiler import compile_source
from planish.runtime.cpu.device import CpuDevice
from planish.system.cores import usable_cores
from planish.system.timing import SETTLING_SECONDS, rounds_for, seconds_of, take_turns
from planish.tools.engines.catalogue import ENGINES
from planish.tools.engines.job import Job

ROUNDS, SECONDS_PER_TURN = 10, 0.3


def engines(threads, target):
    """Return, for each, a function from a path to a function that runs it."""

    def ours(path):
        return compile_source(read(path, None, None), CpuDevice(threads, target)).run

    def peer(name):
        def opened(path):
            session = ENGINES[name].open(Job(str(path), threads=threads))
            return lambda feeds: session(feeds).outputs

        return opened

    def exact_mode(path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(path, options)
        return lambda feeds: dict(enumerate(session.run(None, feeds)))

    return {
        "planish": ours,
        "ONNX Runtime": peer("onnxruntime"),
        "its exact mode": exact_mode,
        "OpenVINO": peer("openvino"),
    }


def saturates(open_model, folder):
    """Multiply the largest codes, two of whose products overflow 16 bits."""
    weights = ",".join(["127"] * 64 * 16)
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 13]>
    probe (float[8, 64] x) => (float[8, 16] y)
    <float one = {{1}}, uint8 u = {{0}}, int8 s = {{0}}, int8[64, 16] w = {{{weights}}}> {{
        codes = QuantizeLinear(x, one, u)
        left = DequantizeLinear(codes, one, u)
        right = DequantizeLinear(w, one, s)
        y = MatMul(left, right)
    }}""")
    onnx.save(model, folder / "probe.onnx")
    [y] = open_model(folder / "probe.onnx")({"x": np.full((8, 64), 255, np.float32)}).values()
    return bool((y != 64 * 255 * 127).any())


def models(folder):
    """Yield a name, the float32 file, the int8 file and the inputs."""
    files = [f"onnx/{name}.onnx" for name in ("model", "model_quantized")]
    ids = np.random.default_rng(0).integers(1000, 20_000, (1, 128))
    tokens = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    yield "MiniLM", *(hf_hub_download("Xenova/all-MiniLM-L6-v2", x) for x in files), tokens
    original, int8 = model_folder("resnet50") / "model.onnx", folder / "resnet50.onnx"
    image = dict(np.load(original.with_name("inputs.npz")))
    planish.quantize(original, int8, to="int8", calibration=[image], max_error=np.inf)
    yield "ResNet-50", original, int8, image


def medians(runs, feeds):
    def turn(run):
        return [seconds_of(run, feeds) for _ in rounds_for(SECONDS_PER_TURN)]

    turns = take_turns(dict(enumerate(runs)), turn, range(ROUNDS), SETTLING_SECONDS)
    return [1e3 * statistics.median(chain(*own)) for own in turns.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--target", type=named_target, default="native")
    arguments = parser.parse_args()
    every = engines(arguments.threads, arguments.target)
    with tempfile.TemporaryDirectory() as scratch:
        inexact = [name for name, each in every.items() if saturates(each, Path(scratch))]
        print(f"Saturating on this processor: {', '.join(inexact) or 'none'}. Times are in ms.\n")
        titles = ["model", *every, "planish, float32", "over the faster exact peer", "over float32"]
        print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
        for name, original, int8, feeds in models(Path(scratch)):
            runs = [*(each(int8) for each in every.values()), every["planish"](original)]
            ours, *peers, floats = times = medians(runs, feeds)
            exact = [t for t, peer in zip(peers, [*every][1:], strict=True) if peer not in inexact]
            cells = (f"{x:.2f}" for x in (*times, min(exact) / ours, floats / ours))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
