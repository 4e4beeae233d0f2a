"""Defines the exit statuses."""

import enum


class Status(enum.IntEnum):
    """The exit statuses. Scripts depend on these numbers."""

    success = 0
    check_failed = 1
    bad_input = 2
    reference_failed = 3
    internal_error = 70
    """Python's own status for a traceback is 1, which would pass for a failed check."""
    interrupted = 130
    broken_pipe = 141
