"""Models that carry state from one call to the next."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import planish
from planish.cli.main import main

COUNTER = Path(__file__).parents[1] / "frontends/tensorflow/data/counter"


def add(program, x=1):
    return program.run({"x": np.array(x, np.float32)})["output_0"]


def test_threads_take_turns():
    program = planish.compile(COUNTER)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(add, [program] * 200)) == [*range(1, 201)]


def test_a_copy_goes_on_from_where_the_program_was(tmp_path):
    program, path = planish.compile(COUNTER), tmp_path / "counter.planish"
    add(program, 5)
    program.save(path)
    copies = planish.load(path), planish.compile(path), pickle.loads(pickle.dumps(program))
    assert [add(each) for each in (*copies, program, *copies)] == [6, 6, 6, 6, 7, 7, 7]


def test_a_refused_call_changes_nothing():
    program = planish.compile(COUNTER)
    with pytest.raises(planish.PlanishError, match="has shape"):
        add(program, [1, 2])
    assert add(program) == 1


def test_what_cannot_keep_state_refuses_it(tmp_path, capsys):
    with pytest.raises(planish.PlanishError, match="carries the variable 'Variable'"):
        planish.Predictor(planish.compile(COUNTER))
    assert main(["compile", str(COUNTER), "-o", str(tmp_path / "libcounter.so")]) == 2
    assert "cannot be a C library" in capsys.readouterr().err


def test_the_tools_take_a_first_call(capsys):
    assert main(["inspect", str(COUNTER), "--profile"]) == 0
    assert main(["verify", str(COUNTER), "--against", "float64"]) == 0


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(8, 3))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("unread", torch.zeros(1, 3))

    def forward(self, x):
        self.rows.index_copy_(0, self.count, x)
        self.count += 1
        self.unread.copy_(x)
        return self.rows.sum(0), self.rows


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_exported_program_keeps_its_buffers(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
    model, inputs = Recorder(), torch.randn(4, 1, 3)
    program = planish.compile(torch.export.export(model, (inputs[0],)), device)
    results = [program.run({"x": x.numpy()}) for x in inputs[:2]]
    program.save(tmp_path / "saved.planish")
    program = planish.compile(tmp_path / "saved.planish", device)
    results += [program.run({"x": x.numpy()}) for x in inputs[2:]]
    for x, result in zip(inputs, results, strict=True):
        for got, want in zip(result.values(), model(x), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-6)
    assert "buffer 'b_rows'" in program._variants[0].donatable
