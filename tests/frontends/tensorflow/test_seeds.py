"""TensorFlow draws the same numbers on every run unless both of a node's seeds are 0."""

import numpy as np
import pytest

from planish.frontends.tensorflow.operators.creation import random
from planish.ir.evaluator import evaluate
from planish.ops.builder import Builder
from planish.ops.core import randomness


@pytest.mark.parametrize(("seed", "seed2"), [(0, 0), (7, 0), (0, 7), (7, 7), (7, 8)])
def test_any_seed_makes_the_numbers_repeat(seed, seed2):
    builder = Builder()
    x = random(randomness.uniform, builder.constant([16]), dtype="float32", seed=seed, seed2=seed2)
    [first], [second] = (evaluate(builder.finish([x]), []) for _ in range(2))
    assert np.array_equal(first, second) == bool(seed or seed2)
