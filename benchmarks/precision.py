"""Time each `precision=` beside float32, in turns, and print a Markdown table.

    python benchmarks/precision.py MODEL... [--device D] [--threads N] [--shape NAME=SIZES]

A model's inputs are the inputs.npz beside it, unless there is none or --shape is given.
"""

import argparse
from pathlib import Path

import numpy as np

import planish
from planish.cli import options
from planish.data.feeds.generation import make_inputs
from planish.frontends import read
from planish.system.timing import rounds_for, seconds_of, take_turns

PRECISIONS = [None, "float16", "bfloat16"]


def inputs_for(path, shapes):
    if not shapes and (stored := path.with_name("inputs.npz")).exists():
        return dict(np.load(stored))
    return make_inputs(read(path, None, None), dict(shapes), 1, 0)


def race(programs, feeds, seconds):
    """Return each program's median latency, and the median ratio of the first one's to it."""

    def turn(program):
        program.run(feeds)  # Brings its weights back into the cache, if they fit.
        return seconds_of(program.run, feeds)

    times = take_turns(dict(enumerate(programs)), turn, rounds_for(seconds, fewest=5))
    return [(np.median(own), np.median(np.divide(times[0], own))) for own in times.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    options.add_shape(parser, "make up inputs, with this shape")
    parser.add_argument("--seconds", type=float, default=5)
    options.add_device(parser)
    arguments = parser.parse_args()
    print("| model | precision | ms | speed-up | weights, MiB | error |\n" + "|---" * 6 + "|")
    for path in arguments.models:
        feeds = inputs_for(path, arguments.shape)
        settings = {"device": arguments.device, "threads": arguments.threads}
        programs = [planish.compile(path, precision=each, **settings) for each in PRECISIONS]
        results = [next(iter(program.run(feeds).values())) for program in programs]
        times = race(programs, feeds, arguments.seconds)
        name = path.parent.name if path.stem == "model" else path.stem
        for precision, program, result, (seconds, speedup) in zip(
            PRECISIONS, programs, results, times, strict=True
        ):
            size = sum(x.nbytes for x in program._variants[-1].weights.values()) >> 20
            error = np.abs(result - results[0]).max() / np.abs(results[0]).max()
            cells = f"{seconds * 1e3:.2f} | {speedup:.2f} | {size} | {error:.0e}"
            print(f"| {name} | {precision or 'float32'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
