"""Measure the host's time for a call through torch.compile, beyond what Dynamo itself takes.

    python benchmarks/gpu/overhead.py [bert-base:1x128 ...]

Each call starts on an idle GPU, with inputs that have moved. Figures are medians, in microseconds.

    own       from Dynamo's call of the back end until that returns, with any wait for a check
    before    of that, until the model's CUDA graph is launched, while the GPU idles
    launches  of that, in launching the model's CUDA graph
    weights   of that, in finding the weights, and checking that they have not moved or changed
    extra     the host's whole time, less that with a back end which returns ready results;
              unlike `own` it counts Dynamo's colder caches, and the lookups that it is spared
    whole     until the GPU is idle again, with Dynamo's time

`before`, `launches` and `weights` come from a second compile with probes, which slow it a little.
"""

import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from unittest.mock import patch

import torch
from measuring import at_two_addresses, converted
from models import MODELS

from planish.integrations.torch import backend as back_end
from planish.integrations.torch import shortcuts
from planish.integrations.torch.backend import backend
from planish.integrations.torch.lookups import Lookups
from planish.integrations.torch.samples import Samples
from planish.runtime.gpu.hardware import Card

_ROUNDS, _CALLS = 5, 60
_OPTIONS = {"unfrozen": {"fallback": False}, "frozen": {"fallback": False, "freeze": True}}
_spans = []
"""The kind, the start and the end of each probed step of the current call."""


def _probed(kind, function):
    def probed(*arguments):
        start = perf_counter()
        result = function(*arguments)
        _spans.append((kind, start, perf_counter()))
        return result

    return probed


def _making_probed(kind, make):
    return lambda *arguments, **keywords: _probed(kind, make(*arguments, **keywords))


def _probes():
    probes = ExitStack()
    for owner, name, wrap in [
        (Card, "capture", partial(_making_probed, "launches")),
        (Lookups, "find", partial(_probed, "weights")),
        (shortcuts, "fingerprint_of", partial(_making_probed, "weights")),
        (Samples, "start", partial(_probed, "weights")),
        (Samples, "are_same", partial(_probed, "weights")),
    ]:
        probes.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
    return probes


def _doing_nothing(graph, example_inputs):
    results = graph(*example_inputs)
    return lambda *_: results


@torch.no_grad()
def prepare(case, device="cuda"):
    """Return each engine's function by name, and the inputs."""
    name, sizes = case.split(":")
    with torch.device(device):
        model = MODELS[name](*map(int, sizes.split("x")))
    module = model.module.half()
    input_sets = at_two_addresses(converted(model.inputs, torch.float16).values())

    def warmed(compiler, **settings):
        function = torch.compile(module, backend=compiler, **settings)
        with patch.object(back_end, "_traced", _making_probed("own", back_end._traced)):
            for inputs in input_sets * 4:
                function(*inputs)
        return function

    functions = {"nothing": warmed(_doing_nothing)}
    for name, options in _OPTIONS.items():
        functions[name] = warmed(backend, options=options)
        with _probes():  # With equal options, Dynamo would reuse the first compile.
            functions[f"{name}, probed"] = warmed(backend, options=options | {"quantize": None})
    return functions, input_sets


def _time_call(function, inputs):
    torch.cuda.synchronize()
    _spans.clear()
    start = perf_counter()
    function(*inputs)
    returned = perf_counter()
    torch.cuda.synchronize()
    times = defaultdict(float, whole=perf_counter() - start, host=returned - start)
    checks = [(begin, end) for kind, begin, end in _spans if kind == "weights"]
    for kind, begin, end in _spans:
        if not any(first < begin < last for first, last in checks):  # Samples have a graph too.
            times[kind] += end - begin
            if kind == "launches":
                times.setdefault("before", begin - _spans[-1][1])
    return times


@torch.no_grad()
def measure(functions, input_sets):
    """Return the figures of each way through planish, and Dynamo's own time."""
    calls = {name: [] for name in functions}
    for _ in range(_ROUNDS):
        for name, function in functions.items():
            calls[name] += [_time_call(function, input_sets[n % 2]) for n in range(_CALLS)]

    def median(name, kind):
        return statistics.median(times[kind] for times in calls[name]) * 1e6

    dynamo = median("nothing", "host")
    figures = {
        name: {"own": median(name, "own")}
        | {kind: median(f"{name}, probed", kind) for kind in ("before", "launches", "weights")}
        | {"extra": median(name, "host") - dynamo, "whole": median(name, "whole")}
        for name in _OPTIONS
    }
    return figures, dynamo


def report(case, figures, dynamo):
    print(f"{case}: Dynamo takes {dynamo:.0f}")
    print(f"{'':10}", *(f"{kind:>9}" for kind in figures["frozen"]))
    for name, own in figures.items():
        print(f"{name:10}", *(f"{x:9.1f}" for x in own.values()))


if __name__ == "__main__":
    for case in sys.argv[1:] or ["bert-base:1x128"]:
        report(case, *measure(*prepare(case)))
