"""Defines and reads the flags that several subcommands share."""

from __future__ import annotations

import argparse
import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from planish.data.feeds.files import files_meant_by, read_inputs
from planish.data.feeds.generation import advice, make_inputs
from planish.data.overwriting import files_of_model, refuse_overwriting
from planish.data.values import describe_all, tensors_in
from planish.errors import ExecutionError, InputError
from planish.executable.signature import Source
from planish.frontends.formats import framework_of
from planish.numerics.precision import PRECISIONS
from planish.system.versions import version_of
from planish.tools.engines.job import EngineError, Job


class Version(argparse.Action):
    """Looks the version up only when asked, for that takes a while."""

    def __init__(self, option_strings: list[str], dest: str) -> None:
        super().__init__(option_strings, dest, nargs=0, help="show the version and exit")

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print("planish", version_of("planish"))
        parser.exit()


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def not_negative(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number, zero or more, not {text!r}")


def writable(text: str) -> Path:
    """Refuse a file that cannot be made before the work starts, not after it."""
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def add_model(parser: argparse.ArgumentParser) -> None:
    # See `recover_model`.
    parser.add_argument("model", metavar="MODEL", help="the model's file").required = False


def recover_model(arguments: argparse.Namespace) -> None:
    """In `--inputs in.npz model.onnx`, the flag takes both files."""
    if vars(arguments).get("model", "") is None:
        if len(vars(arguments).get("inputs", ())) < 2:
            raise InputError(f"MODEL is missing; see `planish {arguments.command} --help`")
        arguments.model = arguments.inputs.pop()


def spare_inputs(arguments: argparse.Namespace) -> None:
    """Refuse to write over a file that the command reads. A saved program may replace itself."""
    given = vars(arguments)
    named = filter(None, given.get("models") or [given.get("model")])
    models = [x for x in named if not _is_saved_again(x, given)]
    read = chain(*map(files_of_model, models), *map(files_meant_by, given.get("inputs", ())))
    written = filter(None, map(given.get, ("output", "json", "trace", "html")))
    refuse_overwriting(map(Path, written), read)


def _is_saved_again(model: str, given: Mapping[str, Any]) -> bool:
    return given["command"] == "compile" and framework_of(model) == "saved"


def add_output(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("-o", "--output", type=writable, required=True, metavar="FILE", help=help)


def add_paths(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="PATH", help=help)


def add_shape(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument(
        "--shape", type=_shape, action="append", default=[], metavar="NAME=SIZES", help=help
    )


def add_inputs(parser: argparse.ArgumentParser) -> None:
    add_paths(
        parser,
        "--inputs",
        ".npz, .json, a test_data_set folder, or [NAME=]FILE.npy for each input "
        "(default: inputs are made up)",
    )
    add_shape(
        parser, "for made-up inputs: an input's shape (ids=1,128) or a dimension's size (batch=8)"
    )
    parser.add_argument(
        "--seed", type=at_least(0), default=0, metavar="N", help="for made-up inputs (default: 0)"
    )


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)=[\[(]?((?:\d+ *[,x]? *)*+)[\])]?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not like ids=1,128 or batch=8")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2])))


def inputs_from(arguments: argparse.Namespace, source: Source, batch: int = 1) -> dict[str, Any]:
    """Return the inputs that the flags of `add_inputs` ask for."""
    if not arguments.inputs:
        return make_inputs(source, dict(arguments.shape), batch, arguments.seed)
    if arguments.shape:
        raise InputError("--shape is for made-up inputs, so it cannot go with --inputs")
    return read_inputs(arguments.inputs, source.inputs, source.overridable)


@contextlib.contextmanager
def blaming_made_up(arguments: argparse.Namespace, feeds: Mapping[str, Any]) -> Iterator[None]:
    """If a run on made-up inputs fails, say which of them to give."""
    try:
        yield
    except (InputError, ExecutionError, EngineError) as error:
        if arguments.inputs or not feeds:
            raise
        shapes = {name: x.shape for name, x in tensors_in(feeds)}
        raise type(error)(f"{error}\n{advice(shapes)}") from None


def job_from(arguments: argparse.Namespace, model: str) -> Job:
    return Job(
        model,
        None,
        arguments.device,
        arguments.threads,
        precision=arguments.precision,
        quantize=vars(arguments).get("quantize"),
    )


def describe_inputs(arguments: argparse.Namespace, feeds: Mapping[str, Any]) -> str:
    made_up = f" (made up, seed {arguments.seed})" * (not arguments.inputs)
    return f"inputs{made_up}: {describe_all(feeds) or 'none'}"


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=list(PRECISIONS),
        help="narrow the operands of float32 matmuls (default: as the model says)",
    )


def add_quantize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantize",
        choices=["int8", "int4", "fp8"],
        help="round the weights of matmuls and embeddings to this type; it needs no data",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument(
        "--threads",
        type=at_least(1),
        metavar="N",
        help="CPU threads (default: what affinity and the cgroup allow)",
    )


def add_language_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "language_model", metavar="MODEL", help="a Hugging Face id or folder, or an ONNX decoder"
    )
    parser.add_argument("--tokenizer", help="an id or a folder (default: the model's own)")
    parser.add_argument(
        "--max-length", type=at_least(1), metavar="N", help="the most tokens in a conversation"
    )
    add_quantize(parser)
    add_device(parser)
