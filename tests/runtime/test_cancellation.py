import itertools

import numpy as np
import pytest
from support.onnx_text import parse

import planish
from planish.errors import ExecutionError
from planish.runtime.cancellation import cancelled_when

LOOP = """g (int64 trips, float[1] x) => (y) {
    y = Loop(trips, , x) <body = step (int64 i, bool go, float[1] a) => (again, b) {
        again = Identity(go)
        b = Cos(a)
    }>
}"""


def test_a_long_loop_stops_and_the_next_run_works():
    program, polls, x = planish.compile(parse(LOOP)), itertools.count(), np.float32([0])
    with cancelled_when(lambda: next(polls) > 20), pytest.raises(ExecutionError, match="terminat"):
        program.run({"trips": np.int64(1 << 60), "x": x})
    assert program.run({"trips": np.int64(1), "x": x})["y"] == 1
