"""NaN, odd attributes and bad indices, against MXNet's own results: see make_edge_data.py."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import planish

DATA = Path(__file__).with_name("edge_data")
CASES = json.loads((DATA / "expected.json").read_text())
CALLS = CASES.pop("calls")


@pytest.mark.parametrize("case", CASES)
def test_results_and_failures_match_mxnet(case):
    compiled = cache(
        lambda: planish.compile(DATA / "edges-symbol.json", outputs=[f"{case}_output"])
    )

    def run(**given):
        feeds = {port.name: np.float32(given[port.name]) for port in compiled().inputs}
        return compiled().run(feeds)[f"{case}_output"]

    for (x, i), expected in zip(CALLS, CASES[case], strict=True):
        if expected is None:
            with pytest.raises(planish.PlanishError, match=r"out of range|scale_width"):
                run(x=x, i=i)
        else:
            np.testing.assert_allclose(run(x=x, i=i), expected, 1e-5, err_msg=f"{x} {i}")
