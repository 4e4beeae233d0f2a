"""Time to the first result and peak memory of a saved program, and the cost of a tiny call.

    python benchmarks/startup.py [FOLDER ...] [--rounds N] [--memory]

Each folder holds model.onnx and inputs.npz. Every measurement has a new process, in which NumPy
and the inputs are already loaded; the engine's imports count. The engines take turns.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

TINY = """<ir_version: 10, opset_import: ["": 21]>
g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"""


def start(engine, model):
    """Return a function that runs the model."""
    if engine == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(model, options)
        return lambda feeds: session.run(None, feeds)
    if engine == "openvino":
        import openvino

        compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return compiled.create_infer_request().infer
    import planish

    program = planish.load(model) if engine == "load" else planish.compile(model)
    return lambda feeds: program.run(feeds)


def measure_here(engine, model, inputs):
    feeds = dict(np.load(inputs))
    began = time.perf_counter()
    run = start(engine, model)
    run(feeds)
    seconds = time.perf_counter() - began
    run(feeds)
    print(seconds, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]))


def measure_elsewhere(job):
    printed = subprocess.check_output([sys.executable, __file__, "--one", *job])
    return [*map(float, printed.split())]


def compare(folder, engines, rounds):
    import planish
    from planish.system.timing import take_turns

    with tempfile.TemporaryDirectory() as scratch:
        model, saved = folder / "model.onnx", Path(scratch, "model.planish")
        planish.compile(model).save(saved)
        jobs = {x: (x, saved if x == "load" else model, folder / "inputs.npz") for x in engines}
        figures = take_turns(jobs, measure_elsewhere, range(rounds))
        cells = [f"file {saved.stat().st_size >> 20} MiB"]
    for engine, rows in figures.items():
        seconds, kibibytes = map(statistics.median, zip(*rows, strict=True))
        cells.append(f"{engine} {seconds:.3f} s, {kibibytes / 1024:.0f} MiB")
    print(f"{folder.name}: {'; '.join(cells)}", flush=True)


def tiny_call():
    import onnx.parser

    from planish.system.timing import take_turns

    model = onnx.parser.parse_model(TINY).SerializeToString()
    feeds = {"x": np.ones((1, 4), np.float32)}
    runs = {engine: start(engine, model) for engine in ("planish", "onnxruntime")}

    def microseconds(run):
        return timeit.timeit(lambda: run(feeds), number=1000) * 1000

    times = take_turns(runs, microseconds, range(25))
    print("a tiny call:", *(f"{name} {statistics.median(us):.1f} µs" for name, us in times.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", action="store_true", help="add OpenVINO and planish.compile")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if arguments.one:
        measure_here(*arguments.one)
        return
    engines = ["load", "onnxruntime", *(["openvino", "compile"] if arguments.memory else [])]
    for folder in arguments.folders:
        compare(folder, engines, arguments.rounds)
    tiny_call()


if __name__ == "__main__":
    main()
