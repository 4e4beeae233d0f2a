"""planish.load: from a saved file to a program."""

from __future__ import annotations

import os

from planish.jit.program import Program
from planish.jit.saving import restore


def load(
    path: str | os.PathLike[str],
    device: str | None = None,
    threads: int | None = None,
    mmap: bool = False,
) -> Program:
    """Open a file that `Program.save` wrote. It holds native code: trust it as you would a program.

    Where that code does not suit the machine or this release, the model is compiled again.

    Args:
        path: the file.
        device: "cpu", "cuda" or "cuda:N"; by default, the kind that it was compiled for.
        threads: how many CPU threads a run uses; by default, what affinity and cgroup allow.
        mmap: map the weights instead of copying them, so that processes share their memory.
            The file may then be replaced or deleted, but nothing may write into it.
    """
    return Program(*restore(path, device, threads, mmap=mmap))
