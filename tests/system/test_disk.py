import errno
import os
import signal
import stat
import subprocess
import sys

import pytest

from planish.system import disk

KILLED = """
import os, signal, sys
from planish.system import disk

if sys.argv[3] == "named":
    disk._open_unnamed = lambda *_: None
with disk.replacing(sys.argv[1]) as file, disk.replacing(sys.argv[1] + ".data"):
    file.write(bytes(100_000))
    signal.raise_signal(int(sys.argv[2]))
"""


@pytest.fixture(params=["unnamed", "named"])
def old(request, tmp_path, monkeypatch):
    """A file to replace, on a system that has unnamed files and on one that has not."""
    if request.param == "named":
        monkeypatch.setattr(disk, "_open_unnamed", lambda *_: None)
    (path := tmp_path / "file").write_bytes(b"old")
    return path


def write(path):
    with disk.replacing(path) as file:
        file.write(b"new")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
def test_a_replacement_keeps_the_mode(old, mode):
    old.chmod(mode)
    write(old)
    assert contents(old.parent) == {"file": b"new"}
    assert stat.S_IMODE(old.stat().st_mode) == mode
    assert signal.getsignal(signal.SIGHUP) in (signal.SIG_DFL, signal.SIG_IGN)


def test_a_new_file_has_the_usual_mode(old):
    write(new := old.with_name("new"))
    assert new.stat().st_mode == old.stat().st_mode


def test_a_link_is_followed(old):
    (link := old.with_name("link")).symlink_to(old)
    write(link)
    assert link.is_symlink() and old.read_bytes() == b"new"


def test_a_failure_keeps_the_old_file_and_names_it(old):
    with pytest.raises(OSError) as caught, disk.replacing(old) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert caught.value.filename == str(old)
    assert contents(old.parent) == {"file": b"old"}


def test_a_pipe_is_written_to():
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as source, open(writer, "wb"):
        write(f"/dev/fd/{writer}")
        assert source.read(3) == b"new"


@pytest.mark.parametrize(
    ("name", "kind"), [("SIGTERM", "named"), ("SIGTERM", "unnamed"), ("SIGKILL", "unnamed")]
)
def test_a_signal_leaves_nothing_behind(tmp_path, name, kind):
    if name == "SIGKILL":
        if (descriptor := disk._open_unnamed(str(tmp_path), 0o600)) is None:
            pytest.skip("this file system has no unnamed files")
        os.close(descriptor)
    (path := tmp_path / "file").write_bytes(b"old")
    number = signal.Signals[name].value
    done = subprocess.run([sys.executable, "-c", KILLED, path, str(number), kind])
    assert done.returncode == -number
    assert contents(tmp_path) == {"file": b"old"}
