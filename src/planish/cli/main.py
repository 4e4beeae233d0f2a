"""The `planish` command: picks a subcommand, and turns errors into exit statuses."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import sys
import textwrap
import traceback
from collections.abc import Sequence
from typing import Any, TextIO

from planish.cli import options
from planish.cli.status import Status
from planish.errors import PlanishError, without_controls
from planish.tools.engines.job import EngineError

COMMANDS = (
    "run",
    "compile",
    "verify",
    "bench",
    "inspect",
    "quantize",
    "generate",
    "serve",
    "cache",
)
"""Each is a module of `planish.cli.commands`."""

_EPILOG = """\
example:
  planish run model.onnx --inputs in.npz --output out.npz

exit status: 0 for success, 1 for a check that failed, 2 for bad input,
3 when a reference engine could not run."""


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser(sys.argv[1:] if argv is None else argv).parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's names can be anything.
    try:
        options.recover_model(arguments)
        options.spare_inputs(arguments)
        with contextlib.redirect_stdout(_Escaping(sys.stdout)):
            status: Status = arguments.main(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        return Status.broken_pipe
    except (PlanishError, OSError, MemoryError) as error:
        print(f"planish: error: {_explain(error)}", file=sys.stderr)
        return Status.reference_failed if isinstance(error, EngineError) else Status.bad_input
    except KeyboardInterrupt:
        return Status.interrupted
    except Exception:
        print(without_controls(traceback.format_exc()), end="", file=sys.stderr)
        print("planish: this is a bug in planish; please report it", file=sys.stderr)
        return Status.internal_error


class _Escaping:
    """A stream that lets no control code through, whichever command prints a model's names."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(without_controls(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{os.fsdecode(error.filename)!r}: {error.strerror}"
    return f"out of memory: {error}" if isinstance(error, MemoryError) else str(error)


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    # An abbreviated flag would stop working when a new flag came to share its prefix.
    style = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = argparse.ArgumentParser(
        "planish",
        description="Compile trained models to native CPU and GPU code.",
        epilog=_EPILOG,
        **style,  # type: ignore[arg-type]
    )
    parser.add_argument("--version", action=options.Version)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    # Only the command that is to run is imported.
    for name in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:
        command = importlib.import_module(f"planish.cli.commands.{name}")
        description = str(command.__doc__)
        subparser = subparsers.add_parser(
            name,
            help=description.splitlines()[0],
            description=description,
            epilog="examples:\n" + textwrap.indent(command.EXAMPLES, "  "),
            **style,  # type: ignore[arg-type]
        )
        subparser.set_defaults(main=command.main)
        command.configure(subparser)
    return parser
