"""A compile makes many long-lived objects; looking through them would take a third of it."""

import contextlib
import gc
from collections.abc import Iterator

from planish.system.forks import at_fork

_pauses: list[None] = []


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    if _pauses:
        gc.enable()
        _pauses.clear()


# A forked child lacks the thread that would have ended the pause.
at_fork(after_in_child=_resume)
