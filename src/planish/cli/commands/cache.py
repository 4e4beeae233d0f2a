"""Show what the cache of compiled code holds, or clear it."""

from __future__ import annotations

import argparse

from planish.cli.status import Status
from planish.system import cache
from planish.text import memory, printable, table

EXAMPLES = """\
planish cache            # its folder, and what it holds
planish cache --clear    # the next compiles start cold"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete every entry")


def main(arguments: argparse.Namespace) -> Status:
    if arguments.clear:
        cache.trim(0)
    rows = [(what, len(sizes), memory(sum(sizes))) for what, sizes in cache.contents().items()]
    print(
        printable(str(cache.cache_folder())),
        table([("", "entries", "size"), *rows], "<>>"),
        sep="\n",
    )
    return Status.success
