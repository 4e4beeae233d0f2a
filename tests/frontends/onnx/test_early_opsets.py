import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.onnx_models import agree, run, shaped

X, ROW = noise(2, 3, 3, 3), noise(3)
BY_CHANNEL = ROW[:, None, None]


@pytest.mark.parametrize(
    ("opset", "nodes", "wanted"),
    [
        (6, "y = Sub<broadcast=1, axis=1>(x, row)", X - BY_CHANNEL),
        (1, "y = Mul<broadcast=1, consumed_inputs=[0, 0]>(x, row)", X * ROW),
        (6, "y = Less<broadcast=1, axis=2>(x, row)", ROW[:, None] > X),
        (6, "y = PRelu(x, row)", np.where(X < 0, X * BY_CHANNEL, X)),
        (5, 'y = Cast<to="DOUBLE">(x)', np.float64(X)),
        (3, "y = Concat(x, x)", np.concatenate([X, X], 1)),
        (1, "y = Pad<paddings=[1, 2]>(row)", np.pad(ROW, (1, 2))),
        (4, "y = Reshape<shape=[0, -1]>(x)", X.reshape(2, -1)),
        (1, "a, b = Split<axis=1>(x, parts) y = Concat(b, a)", np.roll(X, -1, 1)),
        (5, "y = Tile(x, two, two)", np.tile(X, (1, 1, 2, 1))),
        (6, "y = Upsample<height_scale=2.0, width_scale=1.0>(x)", X.repeat(2, 2)),
        (6, "y = Dropout<is_test=1>(x)", X),
        (1, "y = GlobalLpPool<p=1.0>(x)", abs(X).sum((2, 3), keepdims=True)),
    ],
)
def test_each_early_opset_has_its_own_meaning(opset, nodes, wanted):
    assert_same(run(nodes, {"x": X}, opset, row=ROW, two=2.0, parts=[1.0, 2.0]), [wanted])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ImageScaler<scale=0.5, bias=[1.0, -2.0, 3.0]>(x)",
        "a = Affine<alpha=2.0, beta=1.0>(x) b = Scale<scale=3.0>(x)",
        "a = ScaledTanh<alpha=2.0, beta=0.5>(x) b = ParametricSoftplus<alpha=2.0, beta=0.5>(x)",
        "a = Crop<border=[1, 0, 2, 1]>(x) b = Crop<border=[1, 2, 0, 0], scale=[1, 3]>(x)",
        "y = DynamicSlice(x, one, last, last)",
    ],
)
def test_experimental_operators(nodes):
    agree(nodes, *shaped((2, 3, 4, 5), (1, 3, 6, 4)), opset=8, one=[1], last=[-1])
