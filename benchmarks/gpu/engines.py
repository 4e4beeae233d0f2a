"""The ways to run a model. Each has a process of its own, and so its own caches and peak memory."""

import gc
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from measuring import AsFunction, at_two_addresses, converted, error, holding_gpu, turn

import planish

_PAUSE_CYCLES = 5_000_000
_own_seconds = []
"""What planish itself takes of torch.compile's time to a first result."""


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
        # The bfloat16 models are the large ones, for which float32 would take too much memory.
        torch.set_default_dtype(torch.bfloat16 if dtype == "bfloat16" else torch.float32)
        with torch.device("cuda"):
            model = MODELS[name](*map(int, sizes.split("x")))
        torch.set_default_dtype(torch.float32)
        model.module.to(getattr(torch, dtype))
        model.inputs = converted(model.inputs, getattr(torch, dtype))
        return model


# Each of these returns the inputs, and what makes the function. Only that is on the clock.


def _eager(case):
    """Also leaves what the others need: the inputs, and the float32 result."""
    model = case.model()
    model.module.requires_grad_(False)
    want = model.module.float()(*converted(model.inputs, torch.float32).values())
    model.module.to(getattr(torch, case.name.split(":")[2]))
    torch.save(want.cpu(), case.folder / "exact.pt")
    torch.save(model.inputs, case.folder / "inputs.pt")
    return model.inputs, lambda: model.module


def _from_file(opener, name, case):
    inputs = torch.load(case.folder / "inputs.pt")
    return inputs, lambda: AsFunction(opener(case.folder / name, device="cuda"))


def _exported(case):
    model = case.model()
    exported = torch.export.export(model.module, tuple(model.inputs.values()))
    return model.inputs, lambda: AsFunction(planish.compile(exported, device="cuda"))


def _compiled(case, **arguments):
    model = case.model()
    return model.inputs, partial(torch.compile, model.module, **arguments)


def _by_inductor(case, mode):
    from torch._inductor import config

    config.freezing = True
    if mode == "max-autotune":
        _prepare_to_autotune()
    return _compiled(case, mode=mode)


def _prepare_to_autotune():
    """Keep Inductor's compiles from slowing the process that times their kernels."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    # With another ptxas than its workers', it would compile each of their kernels again.
    _set_triton_ptxas_path()
    workers = AsyncCompile.process_pool().process.pid
    os.setpriority(os.PRIO_PROCESS, workers, os.nice(0) + 10)
    AsyncCompile.wait_pool_ready()  # Until then it compiles in threads.


def _by_planish(case, **options):
    from planish.integrations.torch import backend

    def timed(function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        _own_seconds.append(time.perf_counter() - start)
        return result

    def compile_parts(*arguments):
        """Only the first call is timed, which autotunes."""
        calls = [partial(timed, run := timed(untimed, *arguments))]
        return lambda values: calls.pop()(values) if calls else run(values)

    untimed, backend.compile_parts = backend.compile_parts, compile_parts
    backend._traced = partial(timed, backend._traced)
    return _compiled(case, backend=backend.backend, options={"fallback": False, **options})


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
    "planish-torch-frozen-warm": partial(_by_planish, freeze=True),
    "quantized-fp8": partial(_by_planish, freeze=True, quantize="fp8"),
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
    def start(self, name, case, cache):
        """Return the seconds to the first result."""
        os.environ["PLANISH_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
        os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
        torch.backends.cudnn.allow_tf32 = False
        inputs, make = ENGINES[name](case)
        self.input_sets = at_two_addresses(inputs.values())
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        self._tune_alone(name)
        self.function = make()
        self.results = [self.function(*self.input_sets[0]).cpu()]
        seconds = time.perf_counter() - start - self.waited
        self.results += [self.function(*inputs).cpu() for inputs in self.input_sets * 2]
        gc.collect()
        torch.cuda.empty_cache()
        return round(seconds, 1)

    def _tune_alone(self, name):
        """Engines compile side by side, but take turns to time the kernels they choose from."""

        def alone(measure, *arguments, **keywords):
            start = time.perf_counter()
            with holding_gpu(alone=True):
                self.waited += time.perf_counter() - start
                return measure(*arguments, **keywords)

        if name in PEERS:
            from torch._inductor.runtime.benchmarking import benchmarker

            measure = partial(alone, benchmarker.benchmark_gpu)
            benchmarker.benchmark_gpu = partial(_with_host_ahead, measure)
        else:
            from planish.backends.gpu import build
            from planish.runtime.gpu.autotune import Autotuner

            # Its many compiler processes would starve the other engines' one Python thread each.
            polite = ThreadPoolExecutor(1, initializer=os.nice, initargs=[10])
            compile_all = build.compile_all
            build.compile_all = lambda *arguments: polite.submit(compile_all, *arguments).result()
            fastest = Autotuner._fastest
            Autotuner._fastest = lambda *arguments: alone(fastest, *arguments)

    @torch.no_grad()
    def write_onnx(self, case):
        from models import export

        model = case.model()
        model.module.requires_grad_(False)
        torch.save(model.work(), case.folder / "work.pt")
        export(model, case.folder / "model.onnx", dynamic=case.name.endswith(":dynamic"))
        gc.collect()
        torch.cuda.empty_cache()

    def save(self, case):
        self.function.program.save(case.folder / "model.planish")

    @torch.no_grad()
    def turn(self):
        times = turn(self.function, self.input_sets)
        self.results[-1] = self.function(*self.input_sets[0]).cpu()
        return times

    def figures(self, case):
        peak, want = torch.cuda.max_memory_allocated(), torch.load(case.folder / "exact.pt").cuda()
        worst = torch.stack([error(got.cuda(), want) for got in self.results]).max()
        own = {"own_s": round(sum(_own_seconds) - self.waited, 2)} if _own_seconds else {}
        return {"error": float(worst), "peak_mib": peak >> 20} | own

    @torch.no_grad()
    def profile(self):
        """Return the name and the microseconds of each of one call's kernels, in order."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            self.function(*self.input_sets[0])
            torch.cuda.synchronize()
        kernels = [x for x in trace.events() if x.device_type == torch.autograd.DeviceType.CUDA]
        rows, end = [], 0
        for kernel in sorted(
            kernels, key=lambda x: x.time_range.end
        ):  # Some start early, and wait.
            start, end = max(kernel.time_range.start, end), kernel.time_range.end
            rows.append((kernel.name[:120], round(end - start, 1)))
        return rows

    def limits(self):
        """Return what PyTorch reaches in a large float16 matmul and in a large copy."""
        from triton.testing import do_bench

        x = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
        big = torch.randn(1 << 28, device="cuda")
        multiplying, copying = (do_bench(f, return_mode="min") for f in (lambda: x @ x, big.clone))
        return {
            "gpu": torch.cuda.get_device_name(),
            "operations_per_ms": 2 * 8192**3 / multiplying,
            "bytes_per_ms": 2 * big.nbytes / copying,
        }
