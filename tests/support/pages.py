"""Reads the manual's pages, and runs their examples in the current folder.

Those of a page run in order and share their names and files. A `text` block just after one is what
it prints, where `...` stands for anything.
"""

import contextlib
import doctest
import io
import re
import shlex
from typing import NamedTuple

from support import stand_ins

from planish.cli.main import main

_FENCE = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```\n(?:\n?```text\n(.*?)^```\n)?", re.M | re.S)
_OUT_OF_REACH = re.compile(r"\b(cuda|ray|from_pretrained|HuggingFaceTB|planish bench)\b")
"""A GPU, a cluster, a download, or an idle machine."""


class Block(NamedTuple):
    language: str
    code: str
    printed: str
    line: int


def blocks(page):
    text = page.read_text()
    return [
        Block(*found.groups(""), line=text.count("\n", 0, found.start(2)) + 1)
        for found in _FENCE.finditer(text)
    ]


def prose(page):
    return _FENCE.sub("", page.read_text())


def commands(block):
    """Return the words of each command of a shell block."""
    lines = re.split(r"\n|&&", block.code.replace("\\\n", " "))
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def runnable(block):
    """Return what of a block can run here: its Python, or its `planish` commands."""
    if block.language == "sh":
        ours = [shlex.join(words) for words in commands(block) if words[0] == "planish"]
        return [line for line in ours if not _OUT_OF_REACH.search(line)]
    is_beyond = _OUT_OF_REACH.search(re.sub("#.*", "", block.code))
    return [block.code] if block.language == "python" and not is_beyond else []


def run(page):
    names = stand_ins.provide("".join(step for x in blocks(page) for step in runnable(x)))
    for block in blocks(page):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            for step in runnable(block):
                if block.language == "python":
                    exec(compile("\n" * (block.line - 1) + step, page, "exec"), names)
                else:
                    assert main(shlex.split(step)[1:]) == 0, f"{step}\n{output.getvalue()}"
        if block.printed and runnable(block):
            printed = output.getvalue()
            is_same = doctest.OutputChecker().check_output(block.printed, printed, doctest.ELLIPSIS)
            assert is_same, f"{page}:{block.line} printed\n{printed}"
