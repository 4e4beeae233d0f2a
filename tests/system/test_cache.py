import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from planish.system import cache
from planish.system.cache import Cache, key_of

RUN = 'print(planish.compile("model.onnx").run({"x": np.ones((2, 96), "f")})["y"].sum().round(3))\n'
NO_WORKERS = "import subprocess; subprocess.Popen.__init__ = None\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANISH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "cpu"


def test_processes_share_it_at_once(layers, folder, python):
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(python, [RUN] * 3)) == {"2.0"}
    assert not list(folder.glob("*.partial"))
    assert python(NO_WORKERS + RUN) == "2.0"


def test_corrupt_entries_are_made_again(layers, folder, python):
    python(RUN)
    entries = sorted(folder.iterdir())
    whole = [path.read_bytes() for path in entries]
    [program] = folder.with_name("executables").iterdir()
    program.write_bytes(program.read_bytes()[:-9])
    damaged = [b"", whole[1][:100], whole[2][:-1] + b"?", whole[0]]
    for path, content in zip(entries, damaged, strict=False):
        path.write_bytes(content)
    assert python(RUN) == "2.0"
    assert [path.read_bytes() for path in entries] == whole


def test_survives_a_kill_in_the_middle_of_a_write(layers, folder, python):
    script = """
        import resource, signal
        from planish.system.cache import Cache

        Cache("cpu").put("key", b"old")
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
            Cache("cpu").put("key", bytes(1000))
            os._exit(0)
        print(os.WIFSIGNALED(os.waitpid(child, 0)[1]), Cache("cpu").get("key"))
    """
    assert python(script) == "True b'old'"
    assert python(RUN) == "2.0"


def test_home_that_cannot_be_written(layers, python):
    """Root ignores permissions, but nobody can make a folder inside a file."""
    assert python(RUN, PLANISH_CACHE="", XDG_CACHE_HOME="", HOME=str(layers)) == "2.0"


def test_user_with_no_home(layers, python, tmp_path):
    script = "import pwd; pwd.getpwuid = {}.__getitem__; del os.environ['HOME']\n"
    assert python(script + RUN, PLANISH_CACHE="", XDG_CACHE_HOME="", HOME="") == "2.0"
    assert os.listdir(tmp_path) == ["model.onnx"]


def test_deletes_leftovers_and_tritons_entries_but_nothing_else(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 0)
    kept = ["cpu/notes.txt", "triton/python/setup.py"]
    for name in [*kept, "cpu/.1f.partial", f"triton/{'A' * 52}/kernel.cubin"]:
        (folder.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (folder.parent / name).write_text("content")
    Cache("gpu").put("0" * 40, b"blob")
    left = (path for path in folder.parent.rglob("*") if path.is_file())
    assert sorted(str(path.relative_to(folder.parent)) for path in left) == kept


def test_is_bounded_and_keeps_the_newest(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 400 << 10)
    store, keys = Cache("cpu"), [key_of(str(number)) for number in range(1500)]
    for number, key in enumerate([*keys, "0" * 40]):
        store.put(key, bytes(4000))
        os.utime(folder / key, (number, number))
    assert 20 <= len(os.listdir(folder)) <= 102
    assert store.get(keys[0]) is None
    assert store.get(keys[-1]) == bytes(4000)
