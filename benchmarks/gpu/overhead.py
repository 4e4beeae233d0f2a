"""Measure the host's time for a call through torch.compile, beyond what Dynamo itself takes.

    python benchmarks/gpu/overhead.py [bert-base:1x128 ...]

Dynamo's own time is that of a back end which returns ready results. Each call starts on an idle
GPU, with inputs that have moved. All figures are medians, in microseconds.

    before    until the model's first CUDA graph is launched; the GPU idles so long
    total     until the call returns, with any wait for a check of indices
    launches  of that, in the launches of the model's CUDA graphs
    weights   of that, in checking that the weights have not moved or changed
    whole     until the GPU is idle again, with Dynamo's time
"""

import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from time import perf_counter
from unittest.mock import patch

import torch
from measuring import at_two_addresses, converted
from models import MODELS

from planish.integrations.torch.backend import backend
from planish.integrations.torch.samples import Samples
from planish.integrations.torch.stamps import Stamp
from planish.runtime.gpu.hardware import Card

_ROUNDS, _CALLS = 5, 60
_launches = []
"""The start and the end of each in the current call."""


def _noting_launches(capture):
    def capture_noted(*arguments):
        replay = capture(*arguments)

        def noted():
            start = perf_counter()
            replay()
            _launches.append((start, perf_counter()))

        return noted

    return patch.object(Card, "capture", capture_noted)


def _doing_nothing(graph, example_inputs):
    results = graph(*example_inputs)

    def run(*_):
        now = perf_counter()
        _launches.append((now, now))
        return results

    return run


@torch.no_grad()
def prepare(case, device="cuda"):
    """Return each engine's function by name, and the inputs."""
    name, sizes = case.split(":")
    with torch.device(device):
        model = MODELS[name](*map(int, sizes.split("x")))
    module, inputs = model.module.half(), converted(model.inputs, torch.float16)
    functions = {
        "nothing": torch.compile(module, backend=_doing_nothing),
        "unfrozen": torch.compile(module, backend=backend, options={"fallback": False}),
        "frozen": torch.compile(
            module, backend=backend, options={"fallback": False, "freeze": True}
        ),
    }
    input_sets = at_two_addresses(inputs.values())
    with _noting_launches(Card.capture):
        for function in functions.values():
            for each in input_sets * 3:
                function(*each)
    return functions, input_sets


def _time_calls(function, input_sets, times, sampling_launches):
    for number in range(_CALLS):
        inputs = input_sets[number % 2]
        torch.cuda.synchronize()
        _launches.clear()
        start = perf_counter()
        function(*inputs)
        returned = perf_counter()
        torch.cuda.synchronize()
        times["whole"].append(perf_counter() - start)
        launches = _launches[sampling_launches:]
        times["before"].append(launches[0][0] - start)
        times["total"].append(returned - start)
        times["launches"].append(sum(end - begin for begin, end in launches))


def _without_checks():
    patches = ExitStack()
    for kind, method in ((Stamp, "holds"), (Samples, "start"), (Samples, "are_same")):
        patches.enter_context(patch.object(kind, method, lambda *_: True))
    return patches


@torch.no_grad()
def measure(functions, input_sets):
    """Return the figures of the two ways through planish, and Dynamo's own time."""
    checked, unchecked = ({name: defaultdict(list) for name in functions} for _ in range(2))
    for _ in range(_ROUNDS):
        for name, function in functions.items():
            _time_calls(function, input_sets, checked[name], int(name == "frozen"))
            with _without_checks():
                _time_calls(function, input_sets, unchecked[name], 0)
    figures = {
        name: {kind: statistics.median(x) * 1e6 for kind, x in times.items()}
        | {"weights": (statistics.median(times["total"]) - statistics.median(bare["total"])) * 1e6}
        for (name, times), bare in zip(checked.items(), unchecked.values(), strict=True)
    }
    dynamo = figures.pop("nothing")
    for own in figures.values():
        own |= {kind: own[kind] - dynamo[kind] for kind in ("before", "total")}
    return figures, dynamo["total"]


def report(case, figures, dynamo):
    kinds = "before", "total", "launches", "weights", "whole"
    print(f"{case}: Dynamo takes {dynamo:.0f}\n{'':10}", *(f"{kind:>9}" for kind in kinds))
    for name, own in figures.items():
        print(f"{name:10}", *(f"{own[kind]:9.1f}" for kind in kinds))


if __name__ == "__main__":
    for case in sys.argv[1:] or ["bert-base:1x128"]:
        report(case, *measure(*prepare(case)))
