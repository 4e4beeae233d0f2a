"""A model's own tests of a 16-bit value see what would be stored."""

import numpy as np
import pytest
from support.onnx_models import make_model, run
from support.passes import stages

from planish.frontends import read

X = np.float16([1, 200, 300, -300, 2049])
K = np.float16(300)


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("z = IsInf(y)", [False, False, True, True, True]),
        ("d = Div(y, k) z = IsInf(d)", [False, False, True, True, True]),
        ("m = ReduceMean<keepdims=0>(y) z = IsNaN(m)", True),
        ("d = Sub(x, tiny) z = Less(d, x)", [True, False, False, False, False]),
        ("d = Sub(x, tiny) z = Cast<to=6>(d)", [0, 200, 300, -300, 2048]),
        ("s = CumSum(x, zero) f = Floor(s) z = Cast<to=6>(f)", [1, 201, 501, 201, 2248]),
    ],
)
def test_tests_see_rounded_values(test, expected):
    nodes = "y = Mul(x, k) " + test
    *_, result = run(nodes, {"x": X}, k=K, tiny=np.float16(0.01), zero=np.int64(0))
    assert result.tolist() == expected


def test_a_model_without_tests_is_left_alone():
    nodes = """a = Mul(x, x) b = LeakyRelu(a) c = Elu(b) d = HardSwish(c) e = Softplus(d)
        f = Gelu(e) g = LayerNormalization(f, w) h = Softmax(g) y = Clip(h, k)"""
    graph, _ = read(make_model(nodes, {"x": X}, fixed=["x"], k=K, w=X), None, None).build(None)
    before = graph
    for name, after in stages(graph):
        if name == "round_tested_values":
            break
        before = after
    assert name == "round_tested_values"
    assert [node.body for node in after.nodes] == [node.body for node in before.nodes]
