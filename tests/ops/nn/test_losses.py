import numpy as np
import pytest
from support.one_node import OneNode

from planish import PlanishError


def test_an_ignored_label_reads_no_score_and_a_bad_one_is_an_error():
    scores, labels = np.float32([[-1, -2], [np.nan, -np.inf]]), np.int64([1, -100])
    node = OneNode("NegativeLogLikelihoodLoss", scores, labels, fed=[0, 1], ignore_index=-100)
    assert node.run()[0] == 2
    with pytest.raises(PlanishError, match="out of range"):
        OneNode("NegativeLogLikelihoodLoss", scores, labels, fed=[0, 1]).run()
