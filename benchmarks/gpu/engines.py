"""The ways to run a model. Each has a process of its own, and so its own caches and peak memory."""

import copy
import fcntl
import gc
import itertools
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import planish

_TURN_SECONDS = 0.1
_PAUSE_CYCLES = 5_000_000


@dataclass(frozen=True)
class Case:
    name: str
    """MODEL:SIZES:DTYPE, and then :dynamic unless shapes are fixed."""
    folder: Path

    def model(self):
        """Every process makes the same one."""
        from models import MODELS

        name, sizes, dtype = self.name.split(":")[:3]
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = MODELS[name](*map(int, sizes.split("x")))
        model.module.to(getattr(torch, dtype))
        model.inputs = _converted(model.inputs, getattr(torch, dtype))
        return model


def _converted(inputs, dtype):
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


# Each of these returns the inputs, and what makes the function. Only that is on the clock.


def _eager(case):
    """Also leaves what the others need: the inputs, the float32 result and the work to be done."""
    model = case.model()
    model.module.requires_grad_(False)
    exact = copy.deepcopy(model.module).float()
    want = exact(*_converted(model.inputs, torch.float32).values())
    torch.save(want.cpu(), case.folder / "exact.pt")
    torch.save(model.inputs, case.folder / "inputs.pt")
    torch.save(model.work(), case.folder / "work.pt")
    return model.inputs, lambda: model.module


class _Program:
    def __init__(self, program):
        self.program, self.names = program, [port.name for port in program.inputs]

    def __call__(self, *inputs):
        [result] = self.program.run(dict(zip(self.names, inputs, strict=True))).values()
        return result


def _from_file(opener, name, case):
    inputs = torch.load(case.folder / "inputs.pt")
    return inputs, lambda: _Program(opener(case.folder / name, device="cuda"))


def _exported(case):
    model = case.model()
    exported = torch.export.export(model.module, tuple(model.inputs.values()))
    return model.inputs, lambda: _Program(planish.compile(exported, device="cuda"))


def _compiled(case, **arguments):
    model = case.model()
    return model.inputs, partial(torch.compile, model.module, **arguments)


def _by_inductor(case, mode):
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    config.freezing = True
    if mode == "max-autotune":
        # Until its workers are up it compiles in threads, which slow the one that times kernels.
        AsyncCompile.wait_pool_ready()
    return _compiled(case, mode=mode)


def _by_planish(case, **options):
    from planish.integrations.torch.backend import backend

    return _compiled(case, backend=backend, options={"fallback": False, **options})


ENGINES = {
    "max-autotune": partial(_by_inductor, mode="max-autotune"),
    "reduce-overhead": partial(_by_inductor, mode="reduce-overhead"),
    "eager": _eager,
    "planish": partial(_from_file, planish.compile, "model.onnx"),
    "planish-warm": partial(_from_file, planish.compile, "model.onnx"),
    "planish-saved": partial(_from_file, planish.load, "model.planish"),
    "planish-export": _exported,
    "planish-torch": _by_planish,
    "planish-torch-frozen": partial(_by_planish, freeze=True),
}
PEERS = ("max-autotune", "reduce-overhead")


def _with_host_ahead(measure, launch, **keywords):
    """Inductor takes a kernel's least time, which on a busy host includes its launch.

    That would rule out cuBLAS and cuDNN, whose launches take longest. So the GPU pauses now and
    then, and the launches that follow are queued before it needs them, as on an idle host.
    """
    launch()  # The first may compile, which nobody need wait for.
    count = itertools.count()

    def launch_or_pause():
        if next(count) % 50 == 10:
            torch.cuda._sleep(_PAUSE_CYCLES)
        return launch()

    return measure(launch_or_pause, **keywords)


class Engine:
    """What a process holds. race.py calls its methods."""

    waited = 0

    @torch.no_grad()
    def start(self, name, case, cache, lock):
        """Return the seconds to the first result."""
        os.environ["PLANISH_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
        os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
        torch.backends.cudnn.allow_tf32 = False
        inputs, make = ENGINES[name](case)
        # Inputs take turns at two addresses, so that no engine can count on where they are.
        self.input_sets = [[*inputs.values()], [x.clone() for x in inputs.values()]]
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        self._tune_alone(name, lock)
        self.function = make()
        self.results = [self.function(*self.input_sets[0]).cpu()]
        seconds = time.perf_counter() - start - self.waited
        self.results += [self.function(*inputs).cpu() for inputs in self.input_sets * 2]
        return round(seconds, 1)

    def _tune_alone(self, name, lock):
        """Engines compile side by side, but take turns to time the kernels they choose from."""

        def alone(measure, *arguments, **keywords):
            with open(lock, "w") as file:
                start = time.perf_counter()
                fcntl.flock(file, fcntl.LOCK_EX)
                self.waited += time.perf_counter() - start
                return measure(*arguments, **keywords)

        if name in PEERS:
            from torch._inductor.runtime.benchmarking import benchmarker

            measure = partial(alone, benchmarker.benchmark_gpu)
            benchmarker.benchmark_gpu = partial(_with_host_ahead, measure)
        else:
            from planish.backends.gpu.choices import Choices

            race = Choices._race
            Choices._race = lambda *arguments: alone(race, *arguments)

    @torch.no_grad()
    def write_onnx(self, case):
        from models import export

        export(case.model(), case.folder / "model.onnx", dynamic=case.name.endswith(":dynamic"))
        gc.collect()
        torch.cuda.empty_cache()

    def save(self, case):
        self.function.program.save(case.folder / "model.planish")

    @torch.no_grad()
    def turn(self):
        """Return the seconds of some whole calls, each from an idle GPU until it is idle again."""
        times, deadline = [], time.perf_counter() + _TURN_SECONDS
        while len(times) < 10 or time.perf_counter() < deadline:
            inputs = self.input_sets[len(times) % 2]
            start = time.perf_counter()
            self.function(*inputs)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        self.results[-1] = self.function(*inputs).cpu()
        return times[3:]

    def figures(self, case):
        want = torch.load(case.folder / "exact.pt").double()
        errors = torch.stack([(got.double() - want).norm() / want.norm() for got in self.results])
        return {"error": float(errors.max()), "peak_mib": torch.cuda.max_memory_allocated() >> 20}

    def limits(self):
        """Return what PyTorch reaches in a large float16 product and in a large copy."""
        from triton.testing import do_bench

        x = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
        big = torch.randn(1 << 28, device="cuda")
        multiplying, copying = (do_bench(f, return_mode="min") for f in (lambda: x @ x, big.clone))
        return {
            "gpu": torch.cuda.get_device_name(),
            "operations_per_ms": 2 * 8192**3 / multiplying,
            "bytes_per_ms": 2 * big.nbytes / copying,
        }
