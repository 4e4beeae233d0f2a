"""One random model through each device's pipeline, against the evaluator after every pass."""

from dataclasses import replace

import numpy as np
from fuzz import graphs
from fuzz.growing import MOST_ERROR

from planish import PlanishError
from planish.backends.cpu.pipeline import pipeline as cpu_pipeline
from planish.backends.gpu.pipeline import pipeline as gpu_pipeline
from planish.executable.cpu.target import named_target
from planish.executable.gpu.target import H100
from planish.frontends import read
from planish.ir.dtypes import DType
from planish.ir.printer import format_graph
from planish.numerics.precision import Precision
from planish.rewrite.driver import stages
from planish.tools.engines.widening import widen

TARGETS = ["x86-64-v3", "cascadelake", "x86-64", "neoverse-n1"]


def pipelines(seed):
    """The seed picks the CPU, and the precision of matmuls."""
    on_cpu, on_gpu = (
        Precision(DType.float16, activations) if seed % 2 else None for activations in (False, True)
    )
    on_gpu = Precision.named("tf32", activations=True) if seed % 4 == 2 else on_gpu
    target = named_target(TARGETS[seed // 4 % len(TARGETS)])
    return {"cpu": cpu_pipeline(target, on_cpu), "gpu": gpu_pipeline(H100, on_gpu)}


def check(seed, pattern=None):
    """Return each device and pass that changed the graph.

    One seed in four has NaN, infinities and -0 among its inputs.
    """
    model, calls, outputs = graphs.random_model(seed, 3 if pattern else 9, pattern)
    feeds, fired = calls[seed % len(calls)], set()
    feeds = graphs.with_special_values(feeds, seed) if seed % 4 == 2 else feeds
    built, _ = read(model, None, None).build(feeds)
    try:
        expected, exact = (graphs.evaluated(x, feeds) for x in (built, widen(built)[0]))
    except PlanishError:
        assert seed % 4 == 2  # They changed a size that depends on data, which no longer fits.
        return fired
    for device, pipeline in pipelines(seed).items():
        before, judged = format_graph(built), outputs
        for name, graph in stages(built, pipeline):
            if (text := format_graph(graph)) != before:
                judged = [*map(_in_16_bits, judged)] if name == "narrow_matmuls" else judged
                got = map(_where_decided, graphs.evaluated(graph, feeds), expected, exact)
                where = f"the graph before {name}, on the {device}, with seed {seed}"
                graphs.compare(got, expected, judged, where)
                fired.add((device, name))
            before = text
    return fired


def _where_decided(got, expected, exact):
    """Where rounding decides whether a result is finite, any answer stands."""
    if got.dtype.kind != "f" or got.shape != expected.shape:
        return got
    is_decided = (np.isnan(expected) == np.isnan(exact)) & (np.isinf(expected) == np.isinf(exact))
    return np.where(is_decided, got, expected)


def _in_16_bits(output):
    """float16's last place is 2**13 times float32's."""
    return replace(output, error=float(np.clip(output.error * 2**13, 2e-3, MOST_ERROR)))
