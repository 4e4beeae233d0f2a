import pickle

import numpy as np
import pytest
from support.rows import assert_rows, encoder, sentences

import planish
from planish.backends.cpu.backend import CpuBackend
from planish.executable.cpu.target import named_target
from planish.frontends import read
from planish.jit import pickling
from planish.jit.compiler import compile_source
from planish.runtime.cpu.device import CpuDevice

MODEL, MEANING = encoder()


@pytest.fixture
def receive(tmp_path, monkeypatch):
    """Unpickle as a new process on one machine would, and check the program."""
    monkeypatch.setenv("PLANISH_CACHE", str(tmp_path / "cache"))

    def receive(data):
        monkeypatch.setattr(pickling, "_loaded", {})
        program, rows = pickle.loads(data), sentences(3, [4])
        assert_rows(program.run({"ids": np.array(rows)}), rows, MEANING)
        return program

    return receive


@pytest.fixture(scope="module")
def sent():
    return pickle.dumps(planish.compile(MODEL))


def test_a_process_loads_a_program_once(receive, sent):
    assert receive(sent) is pickle.loads(sent)


def test_a_machine_of_another_kind_compiles_once(receive, monkeypatch):
    foreign = next(x for x in map(named_target, ["aarch64", "x86-64"]) if not x.runs_here)
    data = pickle.dumps(compile_source(read(MODEL, None, None), CpuDevice(target=foreign)))
    first = receive(data)
    monkeypatch.setattr(CpuBackend, "build", lambda *_, **__: pytest.fail("compiled again"))
    for program in (first, receive(data)):
        assert not any(x.flags.writeable for x in program._variants[0].weights.values())


def test_a_damaged_copy_is_replaced(receive, sent, tmp_path):
    receive(sent)
    [copy] = tmp_path.glob("cache/programs/*.planish")
    whole = copy.read_bytes()
    copy.unlink()
    copy.write_bytes(whole[:-1])
    receive(sent)
    assert copy.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(receive, sent, tmp_path):
    (tmp_path / "cache").touch()
    receive(sent)


def test_the_cache_keeps_few_programs(receive, sent, tmp_path):
    (folder := tmp_path / "cache/programs").mkdir(parents=True)
    for number in range(9):
        (folder / f"{number}.planish").touch()
    receive(sent)
    assert len(list(folder.glob("*.planish"))) == pickling._MOST_KEPT
