"""A compile that would take minutes ends with its caller, and leaves no process behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

LONG_COMPILE = """
import signal
from planish.backends.cpu.codegen import objects
from planish.executable.cpu.target import host_target

signal.signal(signal.SIGINT, signal.default_int_handler)
objects.warm_up()
print(objects._workers.idle[-1].process.pid, flush=True)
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
