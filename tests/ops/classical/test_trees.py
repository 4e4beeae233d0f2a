import numpy as np
import pytest
from support.built import Built
from support.forests import VALUES, check_forest, predicted

from planish.ops.classical.trees import Forest, Fork, Outcome, predict


@pytest.mark.parametrize(("count", "dtype"), [(1, "float32"), (19, "float32"), (8, "float64")])
def test_every_kind_of_fork(count, dtype):
    check_forest(count, dtype)


@pytest.mark.parametrize("side", [Outcome.less, Outcome.greater])
def test_forks_that_all_test_one_side(side):
    forks = [Fork(0, threshold, side, ~0, ~1) for threshold in np.float32(VALUES).tolist()]
    forest = Forest(range(len(forks)), forks, 2, [(0, 0, 1.0), (1, 0, 100.0)], 1)
    x = np.float32(VALUES)[:, None]
    [got] = Built(lambda x: predict(x, forest), x=["n", 1]).program().run({"x": x}).values()
    assert got.tolist() == [predicted(forest, row) for row in x]
