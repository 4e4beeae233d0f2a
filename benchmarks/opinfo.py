"""Counts the samples of PyTorch's OpInfo database that planish compiles and gets right."""

import argparse
import gc
import sys
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.opinfo import OPERATORS, outcome, samples_of


def count(dtype, options):
    samples, operators = Counter(), Counter()
    for name in options.operators:
        op = OPERATORS[name]
        chosen = samples_of(op, getattr(torch, dtype), options.samples, options.seed)
        outcomes = [outcome(op, sample, options.dynamic, options.export) for sample in chosen]
        samples.update(kind for kind, _ in outcomes)
        remarks = dict(outcomes)
        worst = next((k for k in ("wrong", "unsupported", "right", "untraced") if k in remarks), "")
        operators.update([worst] * bool(worst))
        if worst in ("wrong", "unsupported"):
            print(f"{name}: {worst}: {' '.join(remarks[worst].split())[:200]}", flush=True)
    print(dtype, "samples:", dict(samples), "operators:", dict(operators), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=list(OPERATORS))
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, help="at most so many for each operator")
    parser.add_argument("--seed", type=int, default=0)
    route = parser.add_mutually_exclusive_group()
    route.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    route.add_argument("--export", action="store_true", help="use torch.export, not torch.compile")
    options = parser.parse_args()
    gc.freeze()  # Or most of the time goes on looking through the database for garbage.
    for dtype in options.dtypes:
        count(dtype, options)
    gc.unfreeze()


if __name__ == "__main__":
    main()
