"""The processes that run LLVM end with their caller, and a compile survives without them."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

LONG_COMPILE = """
import signal
from planish.backends.cpu.codegen import objects, workers
from planish.executable.cpu.target import host_target

signal.signal(signal.SIGINT, signal.default_int_handler)
objects.warm_up()
print(workers.idle[-1].process.pid, flush=True)
kind = "<1024 x i64>"
steps = "".join(f"%v{n + 1} = sdiv {kind} %v{n}, %v0\\n" for n in range(300))
source = f"define {kind} @kernel({kind} %v0) {{\\n{steps} ret {kind} %v300\\n}}"
objects.compile_all([source], host_target())
"""


def seconds_used(pid):
    """Return None once the process has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except OSError:
        return None
    return None if state == "Z" else int(fields[10]) / os.sysconf("SC_CLK_TCK")


def wait_until(condition, seconds):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_a_worker_in_a_long_compile_ends_with_its_caller(how, tmp_path):
    environment = os.environ | {"PLANISH_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", LONG_COMPILE]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as caller:
        worker = int(caller.stdout.readline())
        try:
            wait_until(lambda: seconds_used(worker) > 0.7, 120)
            caller.send_signal(how)
            assert caller.wait(10) == -how
            wait_until(lambda: seconds_used(worker) is None, 10)
        finally:
            caller.kill()
            if seconds_used(worker) is not None:
                os.kill(worker, signal.SIGKILL)


RUN = 'print(planish.compile("model.onnx").run({"x": np.ones((2, 96), "f")})["y"].sum().round(3))'
KILLING = """
from planish.backends.cpu.codegen import workers
start, victims = workers.start, iter(range({count}))

def doomed():
    worker = start()
    if next(victims, None) is not None:
        worker.process.kill()
    return worker

workers.start = doomed
"""


def test_a_killed_worker_is_replaced(layers, python, tmp_path):
    assert python(KILLING.format(count=2) + RUN, PLANISH_CACHE=str(tmp_path)) == "2.0"


def test_workers_that_are_always_killed_are_an_error(layers, python, tmp_path):
    script = f"try:\n    {RUN}\nexcept planish.PlanishError as error:\n    print(error)"
    said = python(KILLING.format(count=1000) + script, PLANISH_CACHE=str(tmp_path))
    assert "keep being killed" in said


@pytest.mark.parametrize("setting", ["sys.frozen = True", "sys.base_prefix = 'nowhere'", ""])
def test_an_application_that_holds_python_is_never_started(layers, python, tmp_path, setting):
    application = tmp_path / "application"
    application.write_text("#!/bin/sh\ntouch started\n")
    application.chmod(0o755)
    script = (
        f"import sysconfig; sysconfig.get_paths()\nsys.executable = '{application}'\n{setting}\n"
    )
    assert python(script + RUN, PLANISH_CACHE=str(tmp_path)) == "2.0"
    assert not (tmp_path / "started").exists()
