"""Time the C library and the execution provider beside planish.compile, and print a Markdown table.

    python benchmarks/native.py FOLDER ... [--threads N] [--rounds N]

Each folder holds model.onnx and inputs.npz. A first result is timed as the whole life of a C
process, and for ONNX Runtime as making a session and running it, once it is imported. Needs gcc.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import planish
from planish.system.timing import SETTLING_SECONDS, rounds_for, seconds_of, take_turns

TURN_SECONDS = 0.5
HEADING = """\
| model | code, KiB | first result, over ONNX Runtime's | library's time | provider's time |
|---|--:|--:|--:|--:|"""


def session_of(model, threads, *, with_planish):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if with_planish:
        devices = [x for x in onnxruntime.get_ep_devices() if "Planish" in x.ep_name]
        options.add_provider_for_devices(devices[:1], {"threads": str(threads)})
    return onnxruntime.InferenceSession(model, options)


def build(model, feeds, scratch):
    """Return the size of the library's code."""
    command = [Path(sys.executable).with_name("planish"), "compile", model, "-o", "libmodel.so"]
    subprocess.run(command, cwd=scratch, check=True, stdout=subprocess.DEVNULL)
    source, options = Path(__file__).absolute().with_suffix(".c"), f"-Wl,-rpath,{scratch}"
    command = ["gcc", "-O2", source, "-I.", "-L.", "-lmodel", options, "-o", "native"]
    subprocess.run(command, cwd=scratch, check=True)
    parts = [y for x in feeds.values() for y in (np.int64([x.ndim, *x.shape]), x)]
    (scratch / "inputs").write_bytes(b"".join(x.tobytes() for x in parts))
    listed = subprocess.check_output(["size", "-A", scratch / "libmodel.so"], text=True)
    sections = [line.split() for line in listed.splitlines() if line.startswith(".")]
    return sum(int(size) for name, size, _ in sections if name != ".lrodata")


def latency(function, *arguments):
    function(*arguments)
    return statistics.median(seconds_of(function, *arguments) for _ in rounds_for(TURN_SECONDS, 3))


def compare(folder, scratch, threads, rounds):
    model = (folder / "model.onnx").absolute()
    program, stored = planish.compile(model, threads=threads), np.load(folder / "inputs.npz")
    feeds = {port.name: stored[port.name] for port in program.inputs}
    code_bytes, session = (
        build(model, feeds, scratch),
        session_of(model, threads, with_planish=True),
    )

    def in_c(seconds):
        command = ["./native", str(threads), str(seconds), "inputs", "outputs"]
        return [*map(float, subprocess.check_output(command, cwd=scratch).split())]

    def in_onnxruntime():
        session_of(model, threads, with_planish=False).run(None, feeds)

    entrants = {
        "compile": partial(latency, program.run, feeds),
        "library": lambda: statistics.median(in_c(TURN_SECONDS)),
        "provider": partial(latency, session.run, None, feeds),
        "first": partial(seconds_of, in_c, 0),
        "onnxruntime": partial(seconds_of, in_onnxruntime),
    }
    turns = take_turns(entrants, lambda turn: turn(), range(rounds), SETTLING_SECONDS)
    times = {name: statistics.median(seconds) for name, seconds in turns.items()}
    expected = b"".join(y.tobytes() for y in program.run(feeds).values())
    assert (scratch / "outputs").read_bytes() == expected, "the library's results differ"
    ratios = [times["first"] / times["onnxruntime"]]
    ratios += [times[name] / times["compile"] for name in ("library", "provider")]
    cells = folder.name, str(code_bytes >> 10), *(f"{ratio:.2f}" for ratio in ratios)
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.register_execution_provider_library("planish", planish.execution_provider_library())
    print(HEADING)
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as scratch:
            compare(folder, Path(scratch), arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
