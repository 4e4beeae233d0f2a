"""What a user of the bare wheel does. check-wheel runs it, and has mypy check it."""

import importlib.util
import shutil
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any, assert_type

import numpy as np
import onnx.parser

import planish

assert not any(map(shutil.which, ["cc", "gcc", "clang", "ld"]))
assert not any(map(importlib.util.find_spec, ["torch", "onnxruntime", "ray"]))

MODEL = """<ir_version: 10, opset_import: ["": 21]>
g (float[n, 8, 6, 6] x, float[4, 8, 6, 6] w, uint8[64, 64] a, int8[64, 64] b)
=> (float[n, 4, 1, 1] y, int32[64, 64] c) {
    c = MatMulInteger(a, b)
    scores = Conv(x, w)
    y = Softmax<axis = 1>(scores)
}"""
onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
random = np.random.default_rng(0)
x, w = (random.random((count, 8, 6, 6), np.float32) / 2 for count in (3, 4))
a = random.integers(256, size=(64, 64), dtype=np.uint8)
b = a.view(np.int8)
weights = np.exp(np.einsum("nchw,kchw->nk", x, w))

program = assert_type(planish.compile("model.onnx"), planish.Program)
program.save("model.planish")
for each in (program, assert_type(planish.load("model.planish"), planish.Program)):
    results = assert_type(each.run({"x": x, "w": w, "a": a, "b": b}), dict[str, Any])
    np.testing.assert_array_equal(results["c"], a.astype(int) @ b)
    np.testing.assert_allclose(results["y"].squeeze(), weights / weights.sum(1)[:, None], 1e-4)

for command in ["run", "verify", "inspect"]:
    subprocess.run(["planish", command, "model.onnx"], check=True, stdout=subprocess.DEVNULL)
assert all(getattr(planish, name) for name in planish.__all__)
assert "site-packages" in Path(planish.__file__).parts

if TYPE_CHECKING:  # An unused "ignore" is an error, so each of these mistakes must be seen.
    planish.compile("model.onnx", threads="2")  # type: ignore[arg-type]
    planish.complie("model.onnx")  # type: ignore[attr-defined]
