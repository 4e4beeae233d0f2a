"""Race planish against ONNX Runtime and OpenVINO on the CPU, and print a Markdown table.

    python benchmarks/cpu.py [MODEL ...] [--threads N] [--batch N] [--sequence N]

The models are built from their configurations and exported, with dynamic sizes, on first use.
Needs the `test` extra, diffusers and openvino.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from planish.backends.cache import cache_folder

DEFAULT_MODELS = ["minilm", "bert-base", "distilgpt2", "resnet50", "mobilenet-v2", "vit-base"]
DEFAULT_MODELS += ["whisper-tiny-encoder", "unet-small"]
TEXT_MODELS = {"minilm", "bert-base", "bert-large", "distilgpt2"}
ENGINES = ["planish", "onnxruntime", "openvino"]


def export(name, folder):
    import torch
    from gpu import models

    torch.manual_seed(0)
    with torch.no_grad(), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, name)
        staged.mkdir()
        models.export(models.MODELS[name](1), staged / "model.onnx", dynamic=True)
        staged.rename(folder)


def model_file(name):
    folder = cache_folder() / "benchmark-models" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # In a process of its own, so that PyTorch's threads and memory are gone before the race.
        exporter = multiprocessing.get_context("spawn").Process(target=export, args=(name, folder))
        exporter.start()
        exporter.join()
    return folder / "model.onnx"


def bench(name, arguments):
    options = ["--against", *ENGINES[1:], "--batch", str(arguments.batch), "--rounds", "5"]
    options += ["--shape", f"sequence={arguments.sequence}"] * (name in TEXT_MODELS)
    options += ["--threads", str(arguments.threads)] * bool(arguments.threads)
    with tempfile.NamedTemporaryFile(suffix=".json") as report:
        command = [sys.executable, "-m", "planish", "bench", model_file(name), *options]
        subprocess.run([*command, "--json", report.name], check=True, stdout=subprocess.DEVNULL)
        records = {x["engine"]: x for x in json.loads(Path(report.name).read_text())["records"]}
    if not records["planish"]["accuracy"]["matches"]:
        sys.exit(f"planish is wrong on {name}")
    return [records[engine] for engine in ENGINES]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", default=DEFAULT_MODELS)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--sequence", type=int, default=128)
    arguments = parser.parse_args()
    print(f"Each cell is {' / '.join(ENGINES)}.\n")
    print(
        "| model | speed-up | latency, ms | compile, s | peak memory, MiB |\n|---|---|---|---|---|"
    )
    speedups = []
    for name in arguments.models:
        records = bench(name, arguments)
        ours, *peers = latencies = [record["latency_ms"]["p50"] for record in records]
        speedups.append(min(peers) / ours)
        cells = [
            [f"{latency:.1f}" for latency in latencies],
            [f"{record['compile_seconds']:.1f}" for record in records],
            [f"{record['peak_memory_bytes'] >> 20}" for record in records],
        ]
        print(f"| {name} | {speedups[-1]:.2f} | {' | '.join(map(' / '.join, cells))} |", flush=True)
    print(f"\nMean speed-up {statistics.geometric_mean(speedups):.2f}, lowest {min(speedups):.2f}")


if __name__ == "__main__":
    main()
