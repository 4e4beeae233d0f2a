"""Run many seeds of a fuzzer, in processes whose crash or hang is a finding too.

    PYTHONPATH=tests python -m fuzz.campaign graphs 0 20000 --jobs 2
    PYTHONPATH=tests python -m fuzz.campaign graphs 0 20000 --jobs 16 --device cuda --seconds 300
    PLANISH_VERIFY=1 PYTHONPATH=tests python -m fuzz.campaign passes 0 5000 --jobs 2
    PYTHONPATH=tests python -m fuzz.campaign gpu_kernels 0 500 --jobs 2
    PYTHONPATH=tests python -m fuzz.campaign files 0 100000 --jobs 2

To look into a finding, call that module's `check(seed)`.
"""

import argparse
import importlib
import math
import multiprocessing
import os
import resource
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from planish.jit.devices import open_device

MOST_SECONDS = 300
MOST_BYTES = 6 << 30
SEEDS_PER_PROCESS = 2500


def _serve(arguments, job, seeds, pipe):
    if arguments.device:
        # Or each job would start a worker on every core to compile its kernels.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[job % len(cores) :: arguments.jobs])
    elif arguments.fuzzer != "gpu_kernels":  # PyTorch alone may map more.
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    check = importlib.import_module(f"fuzz.{arguments.fuzzer}").check
    if arguments.device:
        check = partial(check, device=open_device(arguments.device))
    for seed in seeds:
        try:
            check(seed)
            pipe.send(None)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = " ".join(str(error).split())
            text = text if len(text) < 400 else f"{text[:100]} … {text[-300:]}"
            pipe.send(f"{type(error).__name__} in {place.name}: {text}")
            if arguments.device and not isinstance(error, AssertionError):
                return  # A GPU's context may not have survived.


def outcomes(arguments, job, deadline):
    """Yield each of a job's seeds, and how it failed or None."""
    context = multiprocessing.get_context("spawn")
    left = range(arguments.start + job, arguments.stop, arguments.jobs)
    while left and time.monotonic() < deadline:
        ours, theirs = context.Pipe(duplex=False)
        seeds = left[:SEEDS_PER_PROCESS]
        process = context.Process(target=_serve, args=(arguments, job, seeds, theirs))
        process.start()
        theirs.close()
        try:
            for seed, outcome in zip(seeds, _heard(ours, process, deadline), strict=False):
                left = left[1:]
                yield seed, outcome
        finally:
            process.kill()
            process.join()


def _heard(pipe, process, deadline):
    """Yield what a process sends, until it ends or the time is up."""
    while (seconds := min(MOST_SECONDS, deadline - time.monotonic())) > 0 and pipe.poll(seconds):
        try:
            yield pipe.recv()
        except EOFError:
            process.join()
            if process.exitcode:
                yield f"a crash, with status {process.exitcode}"
            return
    if seconds == MOST_SECONDS:
        yield "a hang"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fuzzer", choices=["graphs", "gpu_kernels", "files"])
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", help="for graphs; the default is a CPU with guard pages")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after so long")
    arguments = parser.parse_args()
    if arguments.device and arguments.fuzzer != "graphs":
        parser.error("only graphs run on a device")
    deadline, tried, found = time.monotonic() + arguments.seconds, [], []

    def run(job):
        for seed, outcome in outcomes(arguments, job, deadline):
            tried.append(seed)
            if outcome:
                found.append(seed)
                print(f"{seed}: {outcome}", flush=True)
            if len(tried) % SEEDS_PER_PROCESS == 0:
                print(f"{len(tried)} seeds so far", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(run, range(arguments.jobs)))
    print(f"{len(tried)} seeds tried, {len(found)} found", file=sys.stderr)
    sys.exit(bool(found) or not tried)


if __name__ == "__main__":
    main()
