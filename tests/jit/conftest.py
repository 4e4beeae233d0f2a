import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
from support.onnx_text import parse


@pytest.fixture
def write_model(tmp_path):
    def write(text, **weights):
        onnx.save(parse(text, **weights), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


@pytest.fixture
def layers(write_model):
    """The path of a model with enough work in it for threads to share."""
    rng = np.random.default_rng(0)
    return write_model(
        """g (float[n, 96] x) => (float[n, 96] y) {
            a = MatMul(x, first)
            b = Tanh(a)
            c = MatMul(b, second)
            y = Softmax(c)
        }""",
        first=rng.standard_normal((96, 300), np.float32) / 8,
        second=rng.standard_normal((300, 96), np.float32) / 8,
    )


@pytest.fixture
def python(tmp_path):
    """Run a script in a process of its own, in the test's folder, and return what it prints."""

    def run(script, **environment):
        script = "import os, sys, time, numpy as np, planish\n" + textwrap.dedent(script)
        done = subprocess.run(
            [sys.executable, "-c", script],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
