"""Run many seeds of a fuzzer, in processes whose crash or hang is a finding too.

    PYTHONPATH=tests python -m fuzz.campaign graphs 0 20000 --jobs 2
    PYTHONPATH=tests python -m fuzz.campaign files 0 100000 --jobs 2

To look into a finding, call that module's `check(seed)`.
"""

import argparse
import importlib
import multiprocessing
import resource
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

MOST_SECONDS = 300
MOST_BYTES = 6 << 30
SEEDS_PER_PROCESS = 2500


def _serve(fuzzer, seeds, pipe):
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    check = importlib.import_module(f"fuzz.{fuzzer}").check
    for seed in seeds:
        try:
            check(seed)
            pipe.send(None)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = " ".join(str(error).split())[:200]
            pipe.send(f"{type(error).__name__} in {place.name}: {text}")


def findings(fuzzer, seeds):
    """Yield each seed that fails, and how."""
    context, left = multiprocessing.get_context("spawn"), list(seeds)
    while left:
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(fuzzer, left, theirs))
        process.start()
        theirs.close()
        is_alive = True
        while left and is_alive:
            try:
                is_alive = ours.poll(MOST_SECONDS)
                outcome = ours.recv() if is_alive else "a hang"
            except EOFError:
                process.join()
                is_alive, outcome = False, f"a crash, with status {process.exitcode}"
            seed = left.pop(0)
            if outcome:
                yield seed, outcome
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fuzzer", choices=["graphs", "files"])
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()

    def run(first):
        seeds, count = range(first, min(first + SEEDS_PER_PROCESS, arguments.stop)), 0
        for count, (seed, outcome) in enumerate(findings(arguments.fuzzer, seeds), 1):  # noqa: B007
            print(f"{seed}: {outcome}", flush=True)
        print(f"Seeds {seeds.start} to {seeds[-1]}: {count} found", file=sys.stderr, flush=True)
        return count

    with ThreadPoolExecutor(arguments.jobs) as pool:
        total = sum(pool.map(run, range(arguments.start, arguments.stop, SEEDS_PER_PROCESS)))
    sys.exit(total > 0)


if __name__ == "__main__":
    main()
