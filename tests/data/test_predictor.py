import numpy as np
import pytest
from support.rows import WIDTH, WORDS, assert_rows, encoder, sentences

import planish

MODEL, MEANING = encoder()


@pytest.fixture(scope="module")
def predictor():
    return planish.Predictor(planish.compile(MODEL))


@pytest.mark.parametrize(("lengths", "top"), [([3], (9, 3)), ([1, 2, 3], (9,))])
def test_outputs_are_plain_arrays_unless_their_rows_differ(predictor, lengths, top):
    rows, names = sentences(9, lengths), np.arange(9)
    results = predictor({"name": names, "ids": rows})
    assert list(results) == ["name", "pooled", "top"]
    assert results["name"] is names
    assert (results["pooled"].shape, results["top"].shape) == ((9, WIDTH), top)
    assert_rows(results, rows, MEANING)


def test_no_rows(predictor):
    assert predictor({"ids": []})["pooled"].shape == (0, WIDTH)


def test_a_bad_row_is_told_by_its_other_columns(predictor):
    with pytest.raises(planish.PlanishError, match=r"row 1 .*index.*with name=b\)"):
        predictor({"name": ["a", "b", "c"], "ids": [[1], [WORDS], [2]]})


def test_bad_arguments(predictor):
    with pytest.raises(planish.PlanishError, match="different numbers of rows"):
        predictor({"name": ["a"], "ids": [[1], [2]]})
    with pytest.raises(planish.PlanishError, match="dict of columns, not a list"):
        predictor([[1], [2]])
    with pytest.raises(planish.PlanishError, match="Program, not a str"):
        planish.Predictor("model.onnx")
