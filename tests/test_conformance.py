"""The node tests that ship with onnx, through `planish.backend`."""

import pytest
from support.node_tests import assert_matches, cases, plain

import planish


@pytest.mark.parametrize("case", list(cases()))
def test_node(case):
    prepared = planish.backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        got = prepared.run(plain(list(inputs)))
        assert_matches(list(got), plain(list(outputs)), case.rtol, case.atol)
