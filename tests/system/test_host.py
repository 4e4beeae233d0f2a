"""All that a user does which depends on the operating system. It runs on each of them."""

import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import assert_same, noise

import planish
from planish.system.cores import usable_cores, usable_memory
from planish.system.host import host

X = noise(400, 96)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PLANISH_CACHE", str(tmp_path_factory.getbasetemp() / "caché dir"))


def test_threads_sleep_wake_and_agree(layers):
    alone, shared = (planish.compile(layers, threads=n) for n in (1, 4))
    expected = alone.run({"x": X})["y"]
    assert_same(expected.sum(1), np.ones(len(X), np.float32))
    for _ in range(3):
        with ThreadPoolExecutor(3) as pool:
            for result in pool.map(shared.run, [{"x": X}] * 6):
                assert_same(result["y"], expected, 0)
        time.sleep(0.05)


def test_saving_loading_and_pickling(layers, tmp_path):
    program, path = planish.compile(layers), tmp_path / "mödel.planish"
    for _ in range(2):
        program.save(path)
    copies = [
        planish.load(path),
        planish.load(path, mmap=True),
        pickle.loads(pickle.dumps(program)),
    ]
    for copy in copies:
        assert_same(copy.run({"x": X})["y"], program.run({"x": X})["y"], 0)


def test_a_second_process_starts_from_the_cache(layers, python):
    script = """
        total = planish.compile("model.onnx").run({"x": np.ones((2, 96), "f")})["y"].sum()
        print(total.round(3), "planish.backends" in sys.modules)
    """
    python(script)
    assert python(script) == "2.0 False"


@pytest.mark.parametrize(
    "line",
    [
        "run model.onnx --output out.npz",
        "compile model.onnx -o out.planish --target x86-64-v2",
        "verify model.onnx --against float64",
        "bench model.onnx --seconds 0.1 --rounds 3",
        "inspect model.onnx --trace trace.json",
        "cache",
    ],
    ids=lambda line: line.split()[0],
)
def test_the_command_line(cli, layers, line):
    outcome = cli(*line.split())
    assert outcome.status == 0 and outcome.out, outcome.err


def test_memory_and_cores_are_counted():
    assert 1 <= usable_cores() <= os.cpu_count()
    assert 1 << 20 < host.peak_memory() < usable_memory()
