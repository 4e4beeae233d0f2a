"""Check and time planish on a GPU, beside PyTorch.

    python benchmarks/gpu/race.py [SUITE | CASE ...] [--against MODE ...] [--jobs N] [--json FILE]

A case is MODEL:SIZES:DTYPE, such as bert-base:1x128:float16, and has fixed shapes unless it ends in
:dynamic. The suite `zoo` has eight architectures with dynamic shapes; `race` has the cases that are
compared with torch.compile. Exits with 1 if a result is wrong.
"""

import argparse
import contextlib
import copy
import fcntl
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch._inductor.config
from models import MODELS, export

import planish

ZOO = [name for name in MODELS if name not in ("bert-large", "unet-sd15")]
RACE = ["unet-sd15:2", "bert-large:1x384", "bert-base:1x128", "bert-base:32x128"]
RACE += ["distilgpt2:1x128", "resnet50:1", "resnet50:32", "vit-base:8"]
SUITES = {
    "zoo": [f"{name}:1:{dtype}:dynamic" for name in ZOO for dtype in ("float32", "float16")],
    "race": [f"{case}:float16" for case in RACE],
}
MODES = {
    "reduce-overhead": {"mode": "reduce-overhead"},
    "max-autotune": {"mode": "max-autotune"},
    "planish-torch": {"backend": "planish"},
    "planish-torch-frozen": {"backend": "planish", "options": {"freeze": True}},
}
"""Arguments of torch.compile."""
FLOAT32_TOLERANCE = 1e-4


@contextlib.contextmanager
def holding(folder, kind):
    """Cases are prepared side by side, but each is timed alone."""
    with open(folder / "lock", "w") as file:
        fcntl.flock(file, kind)
        yield


def error_of(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def milliseconds(engine, input_sets):
    """Return the median time of a whole call, from an idle GPU until it is idle again."""
    times, deadline = [], time.perf_counter() + 0.3
    while len(times) < 20 or time.perf_counter() < deadline:
        inputs = input_sets[len(times) % len(input_sets)]
        start = time.perf_counter()
        engine(*inputs)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times[5:]) * 1000, 4)


def planish_engine(path, names):
    program = planish.compile(path, device="cuda")
    return lambda *inputs: program.run(dict(zip(names, inputs, strict=True)))["output"]


def prepare(case, modes, folder):
    """Return the engines by name, inputs for them, and the float32 result."""
    name, sizes, dtype, *dynamic = case.split(":")
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = MODELS[name](*map(int, sizes.split("x")))
    dtype = getattr(torch, dtype)
    model.inputs = {n: x.to(dtype) if x.is_floating_point() else x for n, x in model.inputs.items()}
    inputs = list(model.inputs.values())
    exact = copy.deepcopy(model.module.to(dtype)).float()
    want = exact(*(x.float() if x.is_floating_point() else x for x in inputs))
    path = folder / f"{case}.onnx"
    export(model, path, bool(dynamic))
    makers = {"planish": partial(planish_engine, path, list(model.inputs))}
    makers["eager"] = lambda: model.module
    makers |= {mode: partial(torch.compile, model.module, **MODES[mode]) for mode in modes}
    return makers, inputs, want


@torch.no_grad()
def measure(case, modes, folder):
    os.environ["PLANISH_CACHE"] = tempfile.mkdtemp(dir=folder)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    torch.backends.cudnn.allow_tf32 = False
    torch._inductor.config.freezing = True
    engines, figures = {}, {}
    with holding(folder, fcntl.LOCK_SH):
        makers, inputs, want = prepare(case, modes, folder)
        # Inputs take turns at two addresses, so that no engine can count on where they are.
        input_sets = [inputs, [x.clone() for x in inputs]]
        for name, make in makers.items():
            start = time.perf_counter()
            engine = engines[name] = make()
            errors = [error_of(engine(*inputs), want)]
            seconds = round(time.perf_counter() - start, 1)
            errors += [error_of(engine(*each), want) for each in input_sets * 2]
            worst = float(torch.tensor(errors).max())
            figures[name] = {"first_result_s": seconds, "error": worst}
    with holding(folder, fcntl.LOCK_EX):
        for name, engine in engines.items():
            figures[name]["ms"] = milliseconds(engine, input_sets)
    allowed = max(2 * figures["eager"]["error"], FLOAT32_TOLERANCE)
    return {"case": case, "right": figures["planish"]["error"] <= allowed, "engines": figures}


def attempt(case, modes, folder):
    try:
        result = measure(case, modes, folder)
    except Exception:
        result = {"case": case, "right": False, "engines": {}, "failure": traceback.format_exc()}
    cells = [
        f"{name} {x['ms']:.3f} ms (error {x['error']:.1e}, first {x['first_result_s']} s)"
        for name, x in result["engines"].items()
    ]
    verdict = "ok" if result["right"] else "WRONG " + result.get("failure", "")
    print(case, *cells, verdict, sep=" | ", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=["zoo"])
    parser.add_argument("--against", nargs="*", default=[], choices=MODES)
    parser.add_argument("--jobs", type=int, default=1, help="cases to prepare at once")
    parser.add_argument("--json", type=Path, default=Path("gpu.json"))
    arguments = parser.parse_args()
    cases = [case for name in arguments.cases for case in SUITES.get(name, [name])]
    spawning = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(arguments.jobs, spawning, max_tasks_per_child=1) as pool,
    ):
        one = partial(attempt, modes=arguments.against, folder=Path(folder))
        results = list(pool.map(one, cases))
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    arguments.json.write_text(json.dumps(machine | {"results": results}, indent=1))
    return 0 if all(result["right"] for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
