"""Race planish against ONNX Runtime and OpenVINO on the CPU, and print Markdown tables.

    python benchmarks/cpu.py [MODEL ...] [--threads N] [--batch N] [--sequence N] [--chart FILE]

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

import chart
import numpy as np

from planish.system.cache import cache_folder

GROUPS = {
    "Tuned on": [
        *("minilm", "bert-base", "distilgpt2", "resnet50", "mobilenet-v2", "vit-base"),
        *("whisper-tiny-encoder", "unet-small"),
    ],
    "Other families": [
        *("t5-small", "llama-135m", "dinov2-small", "convnext-tiny", "detr-resnet50"),
        *("wav2vec2-base", "vits"),
    ],
}
ENGINES = ["planish", "onnxruntime", "openvino"]


def export(name, folder):
    import cpu_models

    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, name)
        staged.mkdir()
        cpu_models.export(name, staged)
        staged.rename(folder)


def model_folder(name):
    folder = cache_folder() / "benchmark-models" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # In a process of its own, so that PyTorch's threads and memory are gone before the race.
        exporter = multiprocessing.get_context("spawn").Process(target=export, args=(name, folder))
        exporter.start()
        exporter.join()
    return folder


def resized(x, batch, sequence):
    if sequence and x.ndim == 2 and x.dtype.kind == "i":
        x = x.take(np.arange(sequence), axis=1, mode="wrap")
    return np.concatenate([x] * batch)


def bench(name, arguments):
    folder = model_folder(name)
    options = ["--against", *ENGINES[1:], "--rounds", "5"]
    options += ["--threads", str(arguments.threads)] * bool(arguments.threads)
    with tempfile.TemporaryDirectory() as scratch, np.load(folder / "inputs.npz") as stored:
        inputs, report = Path(scratch, "inputs.npz"), Path(scratch, "report.json")
        sizes = arguments.batch, arguments.sequence
        np.savez(inputs, **{key: resized(x, *sizes) for key, x in stored.items()})
        command = [sys.executable, "-m", "planish", "bench", folder / "model.onnx", *options]
        command += ["--inputs", inputs, "--json", report]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        records = {x["engine"]: x for x in json.loads(report.read_text())["records"]}
    if not records["planish"]["accuracy"]["matches"]:
        sys.exit(f"planish is wrong on {name}")
    return [records[engine] for engine in ENGINES]


def table(names, arguments):
    """Print a row for each model; return the speed-ups."""
    print("| model | speed-up | latency, ms | first result, s | peak memory, MiB |")
    print("|---|---|---|---|---|")
    speedups = {}
    for name in names:
        records = bench(name, arguments)
        ours, *peers = latencies = [record["latency_ms"]["p50"] for record in records]
        speedups[name] = min(peers) / ours
        cells = [
            [f"{latency:.1f}" for latency in latencies],
            [f"{record['compile_seconds']:.2f}" for record in records],
            [f"{record['peak_memory_bytes'] >> 20}" for record in records],
        ]
        row = " | ".join(map(" / ".join, cells))
        print(f"| {name} | {speedups[name]:.2f} | {row} |", flush=True)
    mean, lowest = statistics.geometric_mean(speedups.values()), min(speedups.values())
    print(f"\nThe mean is {mean:.2f}, and the lowest {lowest:.2f}.\n")
    return speedups


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--sequence", type=int, help="tokens; default: 128, or 64 for speech")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the speed-ups as SVG")
    arguments = parser.parse_args()
    print(f"Each cell is {' / '.join(ENGINES)}.\n")
    groups = {"Models": arguments.models} if arguments.models else GROUPS
    speedups = {title: table(names, arguments) for title, names in groups.items()}
    if arguments.chart:
        caption = "Speed-up over the faster of ONNX Runtime and OpenVINO"
        arguments.chart.write_text(chart.bars(caption, speedups))


if __name__ == "__main__":
    main()
