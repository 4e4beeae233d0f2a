"""Says what a compile is doing, to the command line if it listens (private)."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def report(activity: str) -> None:
    if (listen := listener.get()) is not None:
        listen(activity)
