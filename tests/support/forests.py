"""A forest with every kind of fork, and its predictions by plain Python."""

import numpy as np
from support.built import Built

from planish.ops.classical import trees
from planish.ops.classical.trees import Forest, Fork, Outcome

VALUES = [np.nan, -np.inf, -1.0, -0.0, 0.0, 1e-45, 1.0, np.inf]


def random_forest(count):
    rng, forks, leaves = np.random.default_rng(count), [], []

    def grow(depth):
        if depth == 0 or rng.random() < 0.1:
            leaves.append((len(leaves), 0, float(rng.integers(1, 99))))
            return ~(len(leaves) - 1)
        children = grow(depth - 1), grow(depth - 1)
        threshold = float(np.float32(rng.choice(VALUES)))
        forks.append(Fork(int(rng.integers(3)), threshold, int(rng.integers(16)), *children))
        return len(forks) - 1

    return Forest([grow(5) for _ in range(count)], forks, len(leaves), leaves, 1)


def predicted(forest, row):
    total = 0
    for way in forest.roots:
        while way >= 0:
            fork = forest.forks[way]
            a, b = float(row[fork.feature]), fork.threshold
            outcome = (a < b) * Outcome.less | (a == b) * Outcome.equal | (a > b) * Outcome.greater
            way = fork.then if fork.outcomes & (outcome or Outcome.missing) else fork.otherwise
        total += forest.votes[~way][2]
    return [total]


def check_forest(count, dtype, device="cpu"):
    forest = random_forest(count)
    source = Built(lambda x: trees.predict(x, forest), x=(dtype, ["n", 3]))
    x = np.random.default_rng(0).choice(np.float32(VALUES), (70, 3)).astype(dtype)
    wanted = [predicted(forest, row) for row in x]
    assert source.expected({"x": x})[0].tolist() == wanted
    program = source.program(device)
    for rows in (70, 1, 0):
        assert program.run({"x": x[:rows]})["y0"].tolist() == wanted[:rows]
