"""Marks session options that replace weights with `add_initializer`.

ONNX Runtime shows a provider the model's own weights instead, so it must claim nothing there.
"""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

MARK = "planish.has_added_initializers"
"""A session's config entry."""


def mark_from_now_on(options_class: Any) -> None:
    add = options_class.add_initializer

    @functools.wraps(add)
    def add_initializer(options: Any, *arguments: Any) -> None:
        add(options, *arguments)
        if not is_set(options, MARK):
            options.add_session_config_entry(MARK, "1")

    options_class.add_initializer = add_initializer


def is_set(options: Any, entry: str) -> bool:
    with suppress(RuntimeError):  # There is no such entry.
        return bool(options.get_session_config_entry(entry) == "1")
    return False
