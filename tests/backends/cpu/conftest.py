import pytest
from support.aarch64 import EmulatedDevice, Emulator

from planish.executable.cpu.target import named_target
from planish.runtime.cpu.device import CpuDevice


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("aarch64"))


@pytest.fixture(params=["x86-64", "sandybridge", "x86-64-v3", "x86-64-v4", "aarch64"])
def device(request):
    """An x86 level that this machine lacks runs on software models of its matmul units."""
    target = named_target(request.param)
    if target.triple.startswith("aarch64"):
        return EmulatedDevice(request.getfixturevalue("emulator"), target)
    return CpuDevice(2, target if target.runs_here else target.on_host())
