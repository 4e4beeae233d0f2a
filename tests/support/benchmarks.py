"""Benchmark records with the noise of a shared machine."""

from dataclasses import replace

import numpy as np

from planish.tools.speed.records import Accuracy, Record

RIGHT = Accuracy("float64", True, 1e-7)


def recorded(random, ms, jitter, engine="planish"):
    """Rounds as a shared machine gives them: a drift, jitter, and now and then a long stall."""
    stalls = 1 + (random.random(10) < 0.15) * random.exponential(0.8, 10)
    medians = ms * np.exp(random.normal(0, 0.01) + random.normal(0, jitter, 10)) * stalls
    blank = Record("bert|base", 1, "x float32[1, 4]", engine, "1", "cpu", 2)
    latency = dict.fromkeys(["p50", "p90", "p99"], ms)
    return replace(blank, latency_ms=latency, accuracy=RIGHT, round_medians_ms=medians.tolist())
