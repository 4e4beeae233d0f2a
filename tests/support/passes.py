"""The pipelines of passes, as tests run them."""

from planish.backends.cpu.pipeline import pipeline
from planish.executable.cpu.target import host_target
from planish.rewrite import driver


def shared_passes(precision=None):
    """Return the passes that no device owns, in the order in which they run."""
    steps = pipeline(host_target(), precision)
    return [x for x in steps if getattr(x, "func", x).__module__.startswith("planish.passes.")]


def stages(graph, precision=None):
    return driver.stages(graph, shared_passes(precision))


def optimise(graph):
    return driver.optimise(graph, shared_passes())
