"""Times planish and TensorFlow on the models of make_models.py. They take turns.

    python benchmarks/tensorflow/race.py FOLDER [NAME...]

If tf2onnx has made a NAME.onnx of a model, planish is timed on that too.
"""

import contextlib
import statistics
import sys
from pathlib import Path

import numpy as np

from planish.system.timing import SETTLING_SECONDS, take_turns
from planish.tools.engines.job import Job
from planish.tools.engines.process import EngineProcess

ROUNDS, SECONDS_PER_TURN = 5, 0.4


def race(folder, name):
    model, twin = folder / name, folder / f"{name}.onnx"
    model = model if model.exists() else model.with_suffix(".pb")
    entries = {
        "planish": ("planish", model, {}),
        "planish, from ONNX": ("planish", twin, {}),
        "TensorFlow": ("tensorflow", model, {"TF_ENABLE_ONEDNN_OPTS": "1"}),
        "TensorFlow, no oneDNN": ("tensorflow", model, {"TF_ENABLE_ONEDNN_OPTS": "0"}),
    }
    feeds, processes = dict(np.load(folder / f"{name}.npz")), {}
    with contextlib.ExitStack() as stack:
        for label, (engine, path, environment) in entries.items():
            if path.exists():
                processes[label] = stack.enter_context(EngineProcess(engine, environment))
                processes[label].run(Job(str(path)), feeds)
        turns = take_turns(
            processes, lambda x: x.time(SECONDS_PER_TURN), range(ROUNDS), SETTLING_SECONDS
        )
    for label, own in turns.items():
        each = [latency for turn in own for latency in turn]
        median, least = statistics.median(each) * 1e3, min(each) * 1e3
        print(f"{name:15} {label:22} median {median:7.2f} ms, least {least:7.2f} ms", flush=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name in sys.argv[2:] or sorted(path.stem for path in folder.glob("*.npz")):
        race(folder, name)
