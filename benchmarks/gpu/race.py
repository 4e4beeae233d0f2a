"""Check and time planish on a GPU, beside PyTorch.

    python benchmarks/gpu/race.py [SUITE | CASE ...] [--jobs N] [--json FILE] [--profile]

A case is MODEL:SIZES:DTYPE, such as bert-base:1x128:float16, and has fixed shapes unless :dynamic
follows. It runs in eager PyTorch and in planish from ONNX, or in the engines named after it, as in
resnet50:1:float16=planish,max-autotune. docs/performance.md gives the method.
Exits with 1 if an engine fails or an unquantised result of planish's is wrong.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch
from engines import ENGINES, PEERS, Case, Engine
from measuring import TURNS

ZOO = ["minilm", "bert-base", "distilgpt2", "resnet50", "mobilenet-v2", "vit-base"]
ZOO += ["whisper-tiny-encoder", "unet-small"]
RACE = ["unet-sd15:2", "bert-large:1x384", "resnet50:32", "resnet50:1", "vit-base:8"]
RACE += ["bert-base:32x128", "bert-base:1x128", "distilgpt2:1x128"]
RACERS = ",".join([*PEERS, "planish,planish-warm,planish-saved,planish-export"])
BACKEND = ["resnet50:32", "resnet50:1", "vit-base:8", "bert-base:32x128", "bert-base:1x128"]
WARM = ["bert-base:1x128", "resnet50:1"]
COMPILED = ["unet-sd15:2", "swin-t:8", "llama-300m:4x200", "vae-decoder:1024", "resnext50:16"]
COMPILED = [f"{case}:float16" for case in (*COMPILED, "convnext-t:4", *RACE[1:])]
COMPILED += ["flux:1024:bfloat16", "llama-1b:1x4096:bfloat16", "bert-base:32x128:float32"]
UNSEEN = ["pixart:1024", "latte:16", "whisper-large-encoder:2", "w2v-bert:4", "mobilevit-v2:16"]
UNSEEN = [f"{case}:float16" for case in UNSEEN]
"""Nothing is tuned on these, so that they show what a model of one's own may expect."""
OTHERS = [
    f"{x}:bfloat16" for x in ("sd3:1024", "sana:1024", "wan:17", "cogvideox:9", "mistral:1x4096")
]
OTHERS += [f"{x}:float16" for x in ("wav2vec2:4", "regnet-y:16", "efficientnet-b0:32")]
OTHERS += ["modernbert:4x2048:float16", "gemma3:1x4096:bfloat16"]
SUITES = {
    "compile": [f"{case}=planish-torch-frozen,reduce-overhead" for case in COMPILED],
    "fp8": ["flux:1024:bfloat16=quantized-fp8,planish-torch-frozen,reduce-overhead"],
    "others": [f"{case}=planish-torch-frozen,reduce-overhead" for case in OTHERS],
    "unseen": [f"{case}=planish-torch-frozen,reduce-overhead" for case in UNSEEN],
    "zoo": [f"{name}:1:{dtype}:dynamic" for name in ZOO for dtype in ("float32", "float16")],
    "race": [f"{case}:float16={RACERS}" for case in RACE],
    "backend": [f"{case}:float16=planish,planish-torch,planish-torch-frozen" for case in BACKEND],
    "warm": [f"{case}:float16=planish-torch-frozen,planish-torch-frozen-warm" for case in WARM],
    "sdxl": ["unet-sdxl:2:float16=reduce-overhead,planish-export"],
}
RESTARTS = dict.fromkeys(["planish-warm", "planish-saved"], "planish")
RESTARTS["planish-torch-frozen-warm"] = "planish-torch-frozen"
"""Each starts from what another engine left, and ends after its first results."""
_IMPORTED_ONCE = ["torch._dynamo", "transformers.modeling_utils", "diffusers.models.transformers"]
FLOAT32_TOLERANCE = 1e-4


class FailedError(Exception):
    pass


def _serve(pipe):
    os.setpgrp()
    engine = Engine()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send((method(engine, *arguments), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))


class Process:
    """An `Engine` in another process."""

    def __init__(self):
        context = multiprocessing.get_context("forkserver")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs])
        self._process.start()
        theirs.close()

    def call(self, method, *arguments, deadline=None):
        try:
            self._pipe.send((method, arguments))
            is_done = self._pipe.poll(deadline and max(deadline - time.monotonic(), 0))
            result, failure = self._pipe.recv() if is_done else (None, "out of time")
        except (EOFError, OSError):
            result, failure = None, "its process died"
        if failure:
            self.close()
            raise FailedError(failure)
        return result

    def close(self):
        """Its compilers end with it."""
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


class Heat:
    """One case, and its engines."""

    def __init__(self, name, engines, folder, kept, deadline):
        self.case = Case(name, Path(tempfile.mkdtemp(dir=folder)))
        self.kept, self.deadline = kept, deadline
        self.figures = {engine: {} for engine in ENGINES if engine in {"eager", *engines}}
        self.processes = {}
        self.untimed = {*RESTARTS} | (set() if engines & {"eager", "planish"} else {"eager"})

    def chains(self):
        """Return lists of engines. Those of one list must start in order."""
        chains = {}
        for name in self.figures:
            first = RESTARTS.get(name, name)
            chains.setdefault("eager" if first == "planish" else first, []).append(name)
        return [*chains.values()]

    def start(self, chain):
        for name in chain:
            try:
                self._start(name)
            except FailedError as failure:
                self.figures[name]["failure"] = str(failure)
            print(self.case.name, name, self.figures[name], file=sys.stderr, flush=True)

    def _start(self, name):
        case, deadline = self.case, self.deadline
        if deadline and time.monotonic() > deadline:
            raise FailedError("out of time")
        if name == "planish":
            self._process("eager").call(Engine.write_onnx, case, deadline=deadline)
        if name == "planish-saved":
            self._process("planish").call(Engine.save, case, deadline=deadline)
        cache = case.folder / name.removesuffix("-warm")
        if name == "max-autotune" and self.kept:
            cache = self.kept.resolve() / case.name.replace(":", "-")
        is_cold = name in RESTARTS or not cache.exists()
        process = Process()
        seconds = process.call(Engine.start, name, case, cache, deadline=deadline)
        self.figures[name]["first_result_s" if is_cold else "first_result_kept_s"] = seconds
        if name in self.untimed:
            self.figures[name] |= process.call(Engine.figures, case)
            process.close()
        else:
            self.processes[name] = process

    def _process(self, name):
        if name not in self.processes:
            raise FailedError(f"it needs {name}")
        return self.processes[name]

    def run(self, profiles):
        """The engines take turns, while nothing else runs."""
        times = {name: [] for name in self.processes}
        for turn in range(TURNS):
            for name, process in list(self.processes.items()):
                try:
                    times[name] += process.call(Engine.turn)
                    if turn == TURNS - 1:
                        self.figures[name] |= process.call(Engine.figures, self.case)
                        self.figures[name]["ms"] = round(statistics.median(times[name]) * 1000, 4)
                        if profiles:
                            self.figures[name]["kernels_us"] = process.call(Engine.profile)
                except FailedError as failure:
                    self.figures[name]["failure"] = str(failure)
                    del self.processes[name]
        for process in self.processes.values():
            process.close()

    def result(self, limits):
        """An engine that failed makes the case not right, but costs only the figures it is in."""
        figures = self.figures
        result = {"case": self.case.name, "right": False}
        ours = {name: each for name, each in figures.items() if name.startswith("planish")}
        if not any("failure" in each for each in figures.values()):
            allowed = max(2 * figures["eager"]["error"], FLOAT32_TOLERANCE)
            result["right"] = all(each["error"] <= allowed for each in ours.values())
        peers = [figures[name].get("ms") for name in PEERS if name in figures]
        result["speed_ups"] = {
            name: round(min(peers) / each["ms"], 3)
            for name, each in ours.items()
            if peers and all(peers) and "ms" in each
        }
        ms = ours.get("planish", {}).get("ms")
        if ms and self.case.name.split(":")[2] != "float32":
            work = torch.load(self.case.folder / "work.pt")
            floors = {kind: count / limits[f"{kind}_per_ms"] for kind, count in work.items()}
            bound = max(floors, key=floors.get)
            result |= {"bound_by": bound, "share_of_limit": round(floors[bound] / ms, 3)}
        return result | {"engines": figures}


def engines_by_case(names):
    cases = {}
    for case in (case for name in names for case in SUITES.get(name, [name])):
        name, _, engines = case.partition("=")
        cases.setdefault(name, set()).update((engines or "planish").split(","))
        if unknown := cases[name] - ENGINES.keys():
            sys.exit(f"{', '.join(unknown)} is none of {', '.join(ENGINES)}")
    return cases


def race(heats, jobs, profiles):
    """Yield the limits of the GPU, and then each case's result."""
    meter = Process()
    try:
        with ThreadPoolExecutor(jobs) as pool:
            started = [pool.submit(heat.start, chain) for heat in heats for chain in heat.chains()]
        for future in started:
            future.result()
        yield (limits := meter.call(Engine.limits))
        for heat in heats:
            heat.run(profiles)
            yield heat.result(limits)
    finally:
        for process in (meter, *(p for heat in heats for p in heat.processes.values())):
            process.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=["compile"])
    parser.add_argument(
        "--jobs", type=int, default=os.cpu_count(), help="engines that compile at once"
    )
    parser.add_argument("--json", type=Path, default=Path("gpu.json"))
    parser.add_argument("--keep", type=Path, help="a folder for max-autotune's tuning to last in")
    parser.add_argument("--patience", type=float, help="seconds after which compiles are given up")
    parser.add_argument("--profile", action="store_true", help="put each kernel's time in the JSON")
    arguments = parser.parse_args()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or those imports would start CUDA.
    multiprocessing.set_forkserver_preload(_IMPORTED_ONCE)
    deadline = arguments.patience and time.monotonic() + arguments.patience
    with tempfile.TemporaryDirectory() as folder:
        heats = [
            Heat(name, engines, Path(folder), arguments.keep, deadline)
            for name, engines in engines_by_case(arguments.cases).items()
        ]
        outcomes, results = race(heats, arguments.jobs, arguments.profile), []
        report = next(outcomes) | {name: version(name) for name in ("torch", "triton")}
        for result in outcomes:
            results.append(result)
            arguments.json.write_text(json.dumps(report | {"results": results}, indent=1))
            times = (f"{name} {x['ms']}" for name, x in result["engines"].items() if "ms" in x)
            verdict = "ok" if result["right"] else "FAILED"
            ratios = result["speed_ups"].values()
            print(result["case"], *times, *ratios, verdict, sep=" | ", flush=True)
    for name in ENGINES:
        if ratios := [x["speed_ups"][name] for x in results if name in x["speed_ups"]]:
            mean = statistics.geometric_mean(ratios)
            print(f"{name}, {len(ratios)} cases: mean {mean:.2f}, lowest {min(ratios):.2f}")
    return 0 if all(result["right"] for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
