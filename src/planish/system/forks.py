"""Keeps a forked child from inheriting a lock that a thread it lacks was holding (private)."""

import functools
import os
import sys
import threading
from collections.abc import Callable

no_fork = threading.RLock()
"""A fork waits for it. Hold it briefly, and import nothing meanwhile."""


def at_fork(**handlers: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(**handlers)


at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release)


def _renew_property_locks() -> None:
    modules = [module for name, module in sys.modules.items() if name.startswith("planish.")]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    for attribute in (x for each in classes for x in vars(each).values()):
        if isinstance(attribute, functools.cached_property):
            vars(attribute)["lock"] = threading.RLock()


if sys.version_info < (3, 12):  # Until then, all instances share a cached property's lock.
    at_fork(after_in_child=_renew_property_locks)
