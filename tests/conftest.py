import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass, replace

import numpy as np
import onnx
import pytest
from support.onnx_text import parse

os.environ.setdefault("PLANISH_VERIFY", "1")  # Check the graph after every pass.


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def no_earlier_programs(request, monkeypatch):
    """Tests look inside what they compile, and a program from the cache has no nodes to see."""
    if request.module.__name__.rpartition(".")[2] != "test_file_cache":
        monkeypatch.setattr("planish.jit.file_cache.OnnxFile._key", lambda *_: None)


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Run the command line in a folder of its own."""
    from planish.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        outcome = Outcome(status, *capfd.readouterr())
        assert "Traceback" not in outcome.err, outcome.err
        return outcome

    return run


@pytest.fixture
def save(tmp_path):
    """Write a model, or its text, to a file."""

    def write(model, name="model.onnx", **weights):
        model = parse(model, **weights) if isinstance(model, str) else model
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def no_bfloat16_unit(monkeypatch):
    """Have `precision=` narrow weights alone, whatever this processor can multiply."""
    from planish.runtime.cpu import device

    host = device.host_target()
    plain = replace(host, units=tuple(unit for unit in host.units if unit.left.is_integer))
    monkeypatch.setattr(device, "host_target", lambda: plain)


@pytest.fixture
def gpu(monkeypatch):
    """A GPU if there is one, and otherwise Triton's interpreter."""
    from planish.jit.devices import open_device

    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
        return open_device("cuda")


@pytest.fixture
def card(gpu):
    if gpu.target.interpreted:
        pytest.skip("needs a GPU")
    return gpu


@pytest.fixture
def layers(save):
    """The path of a model with enough work in it for threads to share."""
    rng = np.random.default_rng(0)
    return save(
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
