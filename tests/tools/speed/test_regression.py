from dataclasses import replace

import numpy as np
import pytest
from support.benchmarks import recorded

from planish.tools.speed.regression import Verdict, changes


def verdicts(slowdown, jitter):
    random = np.random.default_rng(0)
    pairs = ([[recorded(random, ms, jitter)] for ms in (10 * slowdown, 10)] for _ in range(300))
    return [changes(new, old, 0.05)[0].verdict for new, old in pairs]


@pytest.mark.parametrize("jitter", [0.002, 0.02, 0.1])
def test_noise_is_no_regression(jitter):
    assert verdicts(1, jitter).count(Verdict.slower) <= 2


@pytest.mark.parametrize(("slowdown", "jitter"), [(1.12, 0.002), (1.2, 0.02), (1.7, 0.1)])
def test_a_real_slowdown_is(slowdown, jitter):
    assert verdicts(slowdown, jitter).count(Verdict.slower) >= 285
    assert verdicts(1 / slowdown, jitter).count(Verdict.faster) >= 285


def test_a_busy_hyperthread_is_no_regression():
    blank = recorded(np.random.default_rng(0), 10, 0)
    old = [11.0, 10.9, 10.9, 10.7, 10.8, 10.6, 11.0, 11.0, 10.8, 11.0]
    new = [18.2, 11.6, 11.4, 18.9, 19.5, 19.3, 19.8, 19.6, 11.2, 20.0]
    [change] = changes(*([replace(blank, round_medians_ms=ms)] for ms in (new, old)), 0.05)
    assert change.verdict is Verdict.unclear


def test_a_slower_machine_is_told_by_the_peer():
    random = np.random.default_rng(1)

    def run(ours, theirs):
        return [recorded(random, ours, 0.01), recorded(random, theirs, 0.01, "onnxruntime")]

    assert changes(run(13, 13), run(10, 10), 0.05)[0].verdict is Verdict.unclear
    assert changes(run(13, 10), run(10, 10), 0.05)[0].verdict is Verdict.slower
