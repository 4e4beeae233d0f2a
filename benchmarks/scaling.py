"""Simulate a model on many cores, from its real tasks and their measured times.

    python benchmarks/scaling.py MODEL... [--threads N...] [--shape NAME=SIZES] [--kernels]

Each launch is partitioned as for N threads, and its tasks are timed one after another on one core.
They are then dealt out as the pool deals them, stealing included, and each parallel launch pays a
barrier that is measured on two real threads. Shared caches and memory bandwidth are not modelled,
so the efficiency is an upper bound.

An ONNX file's inputs are as for precision.py. Any other MODEL is a language model's Hugging Face id
or folder, and one step of decoding after 128 tokens is timed.
"""

import argparse
import collections
import heapq
import itertools
import operator
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser
from precision import inputs_for

import planish
from planish.backends.cpu import lowering
from planish.backends.cpu.codegen import pool
from planish.backends.cpu.codegen.llvm import I64, constant
from planish.cli import options
from planish.executable.cpu.abi import Base, LaunchWord
from planish.system.targets import SystemCall
from planish.system.timing import seconds_of, take_turns

RUNS = 5
PROMPT = [*range(128)]
READ_CLOCK = SystemCall("clock_gettime", before=(time.CLOCK_THREAD_CPUTIME_ID,))
LOG = np.zeros(1 << 22, np.int64)
"""Its length so far, and then for each launch a count of tasks and two timespecs more than that."""
SECONDS_PER_SEAT = 30e-9
"""An estimate of what each further thread adds to a barrier: two overlapped cache misses."""


def logged_launch(b, team, launch, bases, target):
    log = b.convert("inttoptr", constant(LOG.ctypes.data, I64), "ptr")
    scratch, tasks = b.word(bases, Base.scratch, log.type), b.word(launch, LaunchWord.tasks)
    record = b.offset(log, b.add(b.word(log, 0), 1), "i64")
    b.store(tasks, record)
    b.store(b.add(b.word(log, 0), b.add(b.mul(tasks, 2), 5)), log)

    def stamp(b, number):
        place = b.offset(record, b.add(b.mul(number, 2), 1), "i64")
        pool._call_system(b, READ_CLOCK, place)

    for number in range(2):  # What lies between these is the clock's own cost.
        stamp(b, constant(number, I64))
    with b.loop(0, tasks) as (each, task):
        pool.run_task(each, launch, bases, task, scratch)
        stamp(each, each.add(task, 2))


def logged(function, *arguments, **options):
    """Call a function, and return for each launch the time of each of its tasks."""
    LOG[0], at, launches = 0, 1, []
    function(*arguments, **options)
    while at < LOG[0]:
        stamps = LOG[at + 1 :][: 2 * LOG[at] + 4].reshape(-1, 2)
        launches.append(np.diff(stamps @ [10**9, 1]) / 1e9)
        at += 1 + stamps.size
    return launches


def inference(path, threads, arguments):
    """Return a program, and what logs one call of it."""
    program = planish.compile(onnx.load(path), threads=threads)
    return program, partial(logged, program.run, inputs_for(path, arguments.shape))


def decoding(model, threads, arguments):
    """Return a language model's program, and what logs one step of decoding."""
    generator = planish.Generator(str(model), threads=threads, quantize=arguments.quantize)

    def launches(tokens):
        return logged(generator.generate, [PROMPT], max_new_tokens=tokens, ignore_eos=True)

    def step():
        before = len(launches(2))
        return launches(3)[before:]

    return generator._engine._decoder._program, step


def least_seconds(runs):
    """Return for each launch the least time of each of its tasks."""
    least = [np.min(alike, axis=0) for alike in zip(*runs, strict=True)]
    clock = np.median([times[0] for times in least])
    return [np.maximum(times[1:] - clock, 0) for times in least]


def task_seconds(model, arguments):
    """Return a program, and its launches for each count of threads. The counts take turns."""
    workload = inference if model.suffix == ".onnx" else decoding
    made = {threads: workload(model, threads, arguments) for threads in (1, *arguments.threads)}
    times = take_turns({n: run for n, (_, run) in made.items()}, operator.call, range(1 + RUNS))
    return made[1][0], {threads: least_seconds(runs[1:]) for threads, runs in times.items()}


def barrier_seconds():
    """Return what a launch of next to no work takes longer on two threads than on one."""
    count = 200
    steps = " ".join(f"x{n + 1} = MatMul(x{n}, w)" for n in range(count))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[48, 64] x0) => (x{count}) {{{steps}}}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="f"), "w"))
    feeds, best = {"x0": np.ones((48, 64), "f")}, {}
    for threads in (1, 2):
        program = planish.compile(model, threads=threads)
        best[threads] = min(seconds_of(program.run, feeds) for _ in range(300)) / count
    return best[2] - best[1] / 2


def span(tasks, threads):
    """Return when the last of a launch's tasks ends."""
    takers = min(threads, len(tasks))
    ends = [len(tasks) * rank // takers for rank in range(takers + 1)]
    tickets = [collections.deque(tasks[a:b]) for a, b in itertools.pairwise(ends)]
    free, now = [(0.0, rank) for rank in range(takers)], 0.0
    while free:
        now, rank = heapq.heappop(free)
        reach = pool.NEIGHBOURS // 2
        near = (rank + side * n for n in range(1, reach + 1) for side in (-1, 1))
        victims = [n % threads for n in near] if rank else range(takers)
        if tickets[rank]:
            heapq.heappush(free, (now + tickets[rank].popleft(), rank))
        elif (other := next((n for n in victims if n < takers and tickets[n]), None)) is not None:
            heapq.heappush(free, (now + tickets[other].pop(), rank))
    return now


def simulated(launches, threads, barrier):
    def seconds(tasks):
        takers = min(threads, len(tasks))
        return (
            sum(tasks) if takers < 2 else span(tasks, threads) + barrier + takers * SECONDS_PER_SEAT
        )

    return np.array([*map(seconds, launches)])


def print_worst(program, serial, launches, seconds, threads):
    """List the kinds of kernel that lose the most time."""
    variant = program._variants[-1]
    kernels = (x for segment in variant.runners for x in variant.code[segment].launches)
    shapes = (" from ".join(str(x.shape) for x in kernel.buffers[:2]) for kernel in kernels)
    lost = collections.defaultdict(lambda: np.zeros(3))
    for one, tasks, many in zip(serial, launches, seconds, strict=True):
        kind = f"{next(shapes, 'sampling') or 'bands'}, {len(tasks)} tasks"
        lost[kind] += [many - sum(one) / threads, sum(one), sum(tasks)]
    for kind, (loss, one, cut) in sorted(lost.items(), key=lambda item: -item[1][0])[:8]:
        print(
            f"    {loss * 1e6:6.0f} us lost of {one * 1e6:.0f} us, {cut * 1e6:.0f} cut up: {kind}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--threads", nargs="+", type=int, default=[8, 16, 32, 96])
    parser.add_argument("--barrier", type=float, help="in microseconds; default: measure it")
    parser.add_argument("--kernels", action="store_true", help="list where time is lost")
    parser.add_argument("--quantize", help="for a language model")
    options.add_shape(parser, "make up inputs, with this shape")
    arguments = parser.parse_args()
    barrier = arguments.barrier / 1e6 if arguments.barrier else barrier_seconds()
    print(f"A barrier takes {barrier * 1e6:.2f} us.\n")
    print(f"| model | {' | '.join(f'{n} threads' for n in arguments.threads)} |")
    print("|---" + "|--:" * len(arguments.threads) + "|")
    pool._launch = logged_launch
    lowering._pool_sources.cache_clear()
    for path in arguments.models:
        program, launches = task_seconds(path, arguments)
        seconds = {n: simulated(launches[n], n, barrier) for n in launches}
        shares = (seconds[1].sum() / n / seconds[n].sum() for n in arguments.threads)
        name = path.parent.name if path.stem == "model" else path.stem
        print(f"| {name} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)
        for n in arguments.threads if arguments.kernels else ():
            print(f"  {seconds[n].sum() * 1e3:.2f} ms on {n} threads")
            print_worst(program, launches[1], launches[n], seconds[n], n)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # Instrumented programs must not outlive this run.
        os.environ["PLANISH_CACHE"] = cache
        main()
