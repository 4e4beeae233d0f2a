import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.kernels import MODELS
from support.onnx_text import parse

import planish
from planish.executable.cpu import abi
from planish.runtime.cpu.device import CpuDevice
from planish.runtime.cpu.threads import POOL
from planish.system.cores import usable_cores

LAYERS = """
        import signal, threading
        program, feeds = planish.compile("model.onnx", threads=3), {"x": np.ones((200, 96), "f")}
        want = program.run(feeds)["y"]

        def is_right():
            return (program.run(feeds)["y"] == want).all()

        def thread_count():
            return len(os.listdir("/proc/self/task"))

        def in_child(check):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if check() else 1)
            return os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture
def hasty_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("name", MODELS)
def test_same_bits_for_any_count_of_threads(name):
    source, calls = MODELS[name]
    feeds, seen = source.feeds(**calls[-1]), set()
    for threads in (1, 2, 3, 7, 64):
        program = source.program(CpuDevice(threads))
        seen |= {tuple(x.tobytes() for x in program.run(feeds).values()) for _ in range(3)}
    assert len(seen) == 1


@pytest.mark.usefixtures("hasty_switches")
@pytest.mark.parametrize(("threads", "callers"), [(2, 8), (64, 3), (9, 80)])
def test_many_callers_with_many_shapes(layers, threads, callers):
    program, x = planish.compile(layers, threads=threads), noise(400, 96)
    want = planish.compile(layers, threads=1).run({"x": x})["y"]

    def call(rows):
        return np.array_equal(program.run({"x": x[:rows]})["y"], want[:rows])

    with ThreadPoolExecutor(callers) as pool:
        assert all(pool.map(call, range(400)))
    assert not pool_words()[: abi.SEATS].any()  # Every seat was given back.


def pool_words():
    return np.ctypeslib.as_array(
        (ctypes.c_int64 * (abi.POOL_BYTES // 8)).from_address(POOL.address)
    )


def test_a_second_caller_gets_half_the_threads(layers):
    program, feeds = planish.compile(layers, threads=8), {"x": noise(4000, 96)}
    want, words = program.run(feeds)["y"], pool_words()
    callers = words[abi.SEATS + abi.CALLER :: abi.LINE][1:8]
    # Another caller holds the first seat, and three workers.
    words[abi.CALLERS], words[abi.OWNERS + 1 : abi.OWNERS + 4] = 1, abi.MOST_THREADS
    try:
        assert_same(program.run(feeds)["y"], want)
    finally:
        words[: abi.SEATS] = 0
    assert (callers - abi.MOST_THREADS).tolist() == [0, 0, 0, 1, 1, 1, 0]


@pytest.mark.usefixtures("hasty_switches")
def test_many_callers_compile_each_variant_once():
    text = "g (float[a, b, c] x, int64[1] axes) => (y) { y = ReduceMin <keepdims = 0> (x, axes) }"
    program, x = planish.compile(parse(text)), noise(3, 4, 5)

    def call(axis):
        assert_same(program.run({"x": x, "axes": np.array([axis])})["y"], x.min(axis))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, [0, 1, 2] * 40))
    assert len(program._variants) == 3


def test_forked_child_starts_threads_of_its_own(layers, python):
    script = """
        print(in_child(lambda: is_right() and thread_count() == 3 and in_child(is_right)))
        print(is_right())
    """
    assert python(LAYERS + script) == "True\nTrue"


def test_fork_while_other_threads_run_and_compile(layers, python, tmp_path):
    script = """
        import gc, itertools, onnx.parser
        text = '''<ir_version: 10, opset_import: ["": 21]>
            g (float[a, b] x, int64[4] pads) => (y) { p = Pad(x, pads) y = Softmax(p) }'''
        rolling = planish.compile(onnx.parser.parse_model(text))

        def compiles(width):
            model = planish.compile("model.onnx", shapes={"x": (width, 96)})
            padded = rolling.run({"x": want, "pads": np.array([0, width, 0, 0])})["y"]
            return padded.shape == (200, 96 + width) and len(model.run({"x": want[:width]})) == 1

        def repeat(work):
            for count in itertools.takewhile(lambda _: busy, itertools.count(1)):
                outcomes.append(work(count % 100 + 1))

        busy, outcomes = compiles(1), []
        works = (compiles, lambda _: is_right())
        others = [threading.Thread(target=repeat, args=[work]) for work in works]
        [thread.start() for thread in others]
        sys.setswitchinterval(1e-4)
        for number in range(5):
            time.sleep(0.023 * number)
            checks = (gc.isenabled, is_right, lambda: compiles(150 + number))
            outcomes.append(in_child(lambda: all(check() for check in checks)))
        busy = False
        [thread.join() for thread in others]
        print(all(outcomes))
    """
    assert python(LAYERS + script, PLANISH_CACHE=str(tmp_path)) == "True"


def test_idle_threads_sleep(layers, python):
    script = """
        def states():
            tasks = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            return {open(f"/proc/self/task/{task}/stat").read().split()[2] for task in tasks}

        while states() != {"S"}:
            time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - before < 0.02, is_right())
    """
    assert python(LAYERS + script) == "True True"


def test_threads_that_have_no_core_are_not_needed(layers, python):
    script = """
        for task in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(task), [min(os.sched_getaffinity(0))])
        print(all(is_right() for _ in range(300)))
    """
    assert python(LAYERS + script) == "True"


def test_follows_affinity(layers, python):
    script = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(planish.compile("model.onnx")._device.threads)
    """
    assert python(script) == "1"


V1 = {"cpu/cpu.cfs_period_us": "100000", "cpu/a/cpu.cfs_period_us": "50000"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "200000 100000"}, 2),
        ("0::/a", {"b/cpu.max": "100000 100000"}, 64),
        ("0::/only/outside", {"cpu.max": "500000 100000"}, 5),
        ("3:cpuset:/\n2:cpu,cpuacct:/a", V1 | {"cpu/a/cpu.cfs_quota_us": "300000"}, 6),
        ("2:cpu:/docker/1f\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "200000"}, 2),
        ("2:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_follows_cgroup_quotas(membership, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def test_ctrl_c_stops_a_compile_and_spoils_no_later_one(layers, python, tmp_path):
    script = """
        import signal
        from planish import progress

        def press(activity):
            if activity.startswith("compiling kernel 2"):
                os.killpg(0, signal.SIGINT)

        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        listening = progress.listener.set(press)
        try:
            planish.compile("model.onnx")
        except KeyboardInterrupt:
            print("stopped")
        progress.listener.reset(listening)
        print(planish.compile("model.onnx").run({"x": np.ones((1, 96), "f")})["y"].sum().round(3))
    """
    assert python(script, PLANISH_CACHE=str(tmp_path)).split() == ["stopped", "1.0"]


@pytest.mark.parametrize(("allowed", "cores"), [(range(8), 4), ([0, 4], 1), ([0, 1, 5], 2)])
def test_hyperthreads_count_once(allowed, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert usable_cores(tmp_path) == cores
