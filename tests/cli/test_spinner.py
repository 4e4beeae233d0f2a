import os
import pty
import sys

from support.onnx_text import parse

import planish
from planish.cli.spinner import busy


def test_a_terminal_sees_what_a_compile_is_doing(monkeypatch):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "w") as writer:
        monkeypatch.setattr(sys, "stderr", writer)
        shown = b""
        with busy("compiling"):
            planish.compile(parse("g (float[4] x) => (float[4] y) { y = Relu(x) }"))
            while b"compiling: preparing weights" not in shown:
                shown += reader.read(4096)
        os.write(terminal, b"end")
        while not shown.endswith(b"end"):
            shown += reader.read(4096)
    assert shown.endswith(b"\r\x1b[Kend")
