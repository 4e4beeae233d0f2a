"""Shows a progress line on a terminal, and prints around it. A pipe gets no progress line."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import sys
import threading
import time
from collections.abc import Iterator

from planish import progress
from planish.text import printable

_SECONDS_PER_FRAME = 0.1
_ERASE_LINE = "\r\x1b[K"


def note(text: str) -> None:
    """Print to standard error, in place of any progress line."""
    print(_ERASE_LINE * sys.stderr.isatty() + printable(f"planish: {text}"), file=sys.stderr)


def print_lines(task: str, lines: Iterator[str]) -> None:
    """Print lines as they come, with a progress line while each is awaited."""
    while True:
        with busy(task):
            line = next(lines, None)
        if line is None:
            return
        print(printable(line), flush=True)


@contextlib.contextmanager
def busy(task: str) -> Iterator[None]:
    """Keep a line about the task and what `progress` reports of it; leave no trace afterwards."""
    if not sys.stderr.isatty():
        yield
        return
    text, done, start = task, threading.Event(), time.monotonic()

    def listen(activity: str) -> None:
        nonlocal text
        text = f"{task}: {activity}"

    def draw() -> None:
        for frame in itertools.cycle("|/-\\"):
            if done.wait(_SECONDS_PER_FRAME):
                break
            line = printable(f"{frame} {time.monotonic() - start:.0f} s  {text}")
            width = shutil.get_terminal_size().columns - 1
            print(_ERASE_LINE + line[:width], end="", file=sys.stderr, flush=True)
        print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    token, painter = progress.listener.set(listen), threading.Thread(target=draw, daemon=True)
    painter.start()
    try:
        yield
    finally:
        done.set()
        painter.join()
        progress.listener.reset(token)
