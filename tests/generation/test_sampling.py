"""Draws follow the distribution that transformers' logits processors leave."""

import numpy as np
import pytest

from planish.generation.options import Options
from planish.generation.request import Request
from planish.generation.sampling import Sampler
from planish.jit.devices import open_device

LOGITS = np.random.default_rng(0).standard_normal(100).astype(np.float32) * 2
DRAWS = 4000


def distribution(temperature=1, top_k=0, top_p=1):
    order = np.argsort(-LOGITS)[: top_k or None]
    chances = np.exp(LOGITS[order].astype(float) / temperature)
    chances /= chances.sum()
    chances[np.cumsum(chances) - chances >= top_p] = 0
    return np.bincount(order, chances / chances.sum(), len(LOGITS))


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 3}, {"top_k": 5}, {"top_k": 70, "temperature": 9}, {"top_p": 0.6},
     {"top_k": 10, "top_p": 0.7, "temperature": 2}, {"top_k": 1000}],
    ids=str,
)  # fmt: skip
def test_frequencies(options):
    requests = [Request([0], Options(**{"temperature": 1} | options, seed=n)) for n in range(DRAWS)]
    tokens = Sampler(open_device("cpu")).sample(np.tile(LOGITS, (DRAWS, 1, 1)), requests)
    counts, expected = np.bincount(tokens, minlength=len(LOGITS)), distribution(**options) * DRAWS
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) < 4.5 * np.sqrt(expected) + 2).all()


def test_rows_keep_their_own_options_and_faults():
    logits = np.tile(LOGITS, (4, 1, 1))
    logits[2, 0, 7], logits[3, 0, :50] = np.nan, -np.inf
    options = [Options(), Options(temperature=5, top_p=0), Options(temperature=1), Options()]
    tokens = Sampler(open_device("cpu")).sample(logits, [Request([0], x) for x in options])
    assert tokens == [LOGITS.argmax(), LOGITS.argmax(), -1, 50 + LOGITS[50:].argmax()]


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return open_device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")


def test_greedy_takes_the_first_of_the_greatest(device):
    rows = [
        [-3, -1, -1],
        [-0.0, 0, -1],
        [1e-45, 3e-45, 0],
        [1, 3e38, 3e38],
        [-np.inf, -3e38, -np.inf],
    ]
    faulty = [[0, np.nan, 1], [-np.nan, 0, 1], [0, np.inf, 1], [-np.inf] * 3]
    logits = np.float32(rows + faulty)[:, None]
    tokens = Sampler(device).sample(logits, [Request([0], Options())] * len(logits))
    assert tokens == [1, 0, 1, 1, 1, -1, -1, -1, -1]


def test_a_large_vocabulary_is_drawn_from_in_parts_with_no_wait(device):
    logits = np.full((2, 1, 20001), -50, np.float32)
    logits[:, 0, [5, 9000, 20000]] = 3, 2, 4
    options = Options(temperature=1, top_p=0.5, repetition_penalty=9, seed=0)
    sampler = Sampler(device)
    assert sampler.sample(logits, [Request([20000], options), Request([5], options)]) == [5, 20000]
    if device.name != "cpu":
        [program] = sampler._programs.values()
        assert not any(x.fallible for x in program._variants[0].runners.values())
