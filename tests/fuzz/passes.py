"""One random model through each device's pipeline, against the evaluator after every pass."""

from dataclasses import replace

from fuzz import graphs

from planish.backends.cpu.pipeline import pipeline as cpu_pipeline
from planish.backends.gpu.pipeline import pipeline as gpu_pipeline
from planish.executable.cpu.target import named_target
from planish.frontends import read
from planish.ir.dtypes import DType
from planish.ir.printer import format_graph
from planish.numerics.precision import Precision
from planish.rewrite.driver import stages

TARGETS = ["x86-64-v3", "cascadelake", "x86-64", "neoverse-n1"]


def pipelines(seed):
    """The seed picks the CPU, and whether matmuls are narrowed."""
    on_cpu, on_gpu = (
        Precision(DType.float16, activations) if seed % 2 else None for activations in (False, True)
    )
    target = named_target(TARGETS[seed // 2 % len(TARGETS)])
    return {"cpu": cpu_pipeline(target, on_cpu), "gpu": gpu_pipeline(on_gpu)}


def check(seed, pattern=None):
    """Return each device and pass that changed the graph."""
    model, calls, outputs = graphs.random_model(seed, 3 if pattern else 9, pattern)
    feeds = calls[seed % len(calls)]
    built, _ = read(model, None, None).build(feeds)
    expected, fired = graphs.evaluated(built, feeds), set()
    for device, pipeline in pipelines(seed).items():
        before, judged = format_graph(built), outputs
        for name, graph in stages(built, pipeline):
            if (text := format_graph(graph)) != before:
                judged = [*map(_in_16_bits, judged)] if name == "narrow_matmuls" else judged
                where = f"the graph before {name}, on the {device}, with seed {seed}"
                graphs.compare(graphs.evaluated(graph, feeds), expected, judged, where)
                fired.add((device, name))
            before = text
    return fired


def _in_16_bits(output):
    return replace(output, error=max(output.error, 2e-3))
