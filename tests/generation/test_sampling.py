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
