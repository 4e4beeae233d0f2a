"""Reads the inputs of one call from files: .npz, .npy, JSON and ONNX's test data."""

from __future__ import annotations

import contextlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from planish.data.feeds import json_file
from planish.data.feeds.conversion import converted
from planish.data.values import describe_port
from planish.errors import InputError
from planish.executable.signature import Port, own_name
from planish.frontends.files import refuse_lfs_pointer
from planish.ir.dtypes import Container
from planish.system.disk import first_bytes

_NUMBERED = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
_ELEMENT = re.compile(r"(.+)\[\d+\]")
_DAMAGE = (ValueError, EOFError, NotImplementedError, RuntimeError, zipfile.BadZipFile, zlib.error)
_BAD_HEADER = (SyntaxError, TokenError, OverflowError, MemoryError)
"""NumPy parses the header of an array as Python, and trusts its shape."""
_NPY = b"\x93NUMPY"
_BY_CONTENT = {rb"PAR[1E]": "parquet", _NPY: "npy", rb"(?s)PK\x03\x04.{,500}\.npy": "npz"}
SUFFIXES = {f".{kind}": kind for kind in ("parquet", "npz", "npy", "json", "pb")}
SUFFIXES |= {".pq": "parquet", ".parq": "parquet"}


def kind_of(path: Path, data: bytes | None = None) -> str | None:
    """Return "parquet", "npz", "npy", "json" or "pb": by content, or failing that by name."""
    head = first_bytes(path) if data is None else data
    found = (kind for start, kind in _BY_CONTENT.items() if re.match(start, head))
    if kind := next(found, SUFFIXES.get(path.suffix.lower())):
        return kind
    if re.match(rb"\x08[^\0]|\x10[\x01-\x1f]", head) and data is not None:
        return "pb"  # A tensor's sizes or its type, which is too weak a sign to pick a file by.
    return "json" if re.match(rb"(\xef\xbb\xbf)?\s*[\[{]", head) and not path.suffix else None


def read_inputs(
    specs: Sequence[str], ports: Sequence[Port], optional: Sequence[Port] = ()
) -> dict[str, Any]:
    """Return a value of the right type for each of `ports`, and for the `optional` ones given."""
    given = read_unconverted(specs, ports, optional)
    known = (port for port in (*ports, *optional) if port.name in given)
    return {port.name: converted(given[port.name], port) for port in known}


def read_unconverted(
    specs: Sequence[str], ports: Sequence[Port], optional: Sequence[Port] = ()
) -> dict[str, Any]:
    known = _by_any_name((*ports, *optional))
    given: dict[str, Any] = {}
    for spec in specs:
        readings = _readings(spec)
        name, path = next((x for x in reversed(readings) if x[0] in known), readings[0])
        for key, value in _Reader(ports, known).read(path, name):
            if (key := own_name(key, ports)) in given:
                raise InputError(f"input {key!r} is given twice, the second time in {str(path)!r}")
            given[key] = value
    return with_right_names(given, ports, optional)


def with_right_names(
    given: dict[str, Any], ports: Sequence[Port], optional: Sequence[Port] = ()
) -> dict[str, Any]:
    known = {port.name: port for port in (*ports, *optional)}
    given = {
        **{port.name: None for port in ports if port.containers[:1] == (Container.optional,)},
        **_with_sequences(given, known),
    }
    faults = [f"unknown input {name!r}" for name in given if name not in known]
    faults += [f"missing input {port.name!r}" for port in ports if port.name not in given]
    if faults:
        takes = ", ".join(f"{port.name!r}: {describe_port(port)}" for port in ports)
        raise InputError(f"{', '.join(faults)}; the model takes {takes or 'no inputs'}")
    return given


def files_meant_by(spec: str) -> Iterator[Path]:
    """Yield the files that `read_inputs` may open, whatever the model's inputs are called."""
    for _, path in _readings(spec):
        with contextlib.suppress(InputError):
            yield from _files_in(path) if os.path.isdir(path) else [path]


def _readings(spec: str) -> list[tuple[str | None, Path]]:
    """Return each way to take it as [NAME=]PATH: both a name and a path may have a "=" in them."""
    if "=" not in spec or os.path.exists(spec):
        return [(None, Path(spec))]
    places = (place for place, character in enumerate(spec) if character == "=")
    return [(spec[:at], Path(os.path.expanduser(spec[at + 1 :]))) for at in places]


def _by_any_name(ports: Sequence[Port]) -> dict[str, Port]:
    return {name: port for port in ports for name in (port._alias or port.name, port.name)}


def _with_sequences(given: dict[str, Any], known: dict[str, Port]) -> dict[str, Any]:
    """Gather `NAME[0]`, `NAME[1]` and so on, as `save_npz` writes them, into a list."""
    gathered = dict(given)
    for name in {match[1] for key in given if (match := _ELEMENT.fullmatch(key))} - given.keys():
        if name in known and Container.sequence in known[name].containers:
            items = gathered[name] = []
            while (key := f"{name}[{len(items)}]") in gathered:
                items.append(gathered.pop(key))
    return gathered


class _Reader:
    def __init__(self, ports: Sequence[Port], known: dict[str, Port]) -> None:
        self._ports, self._known = ports, known

    def read(self, path: Path, name: str | None) -> list[tuple[str, Any]]:
        if path.is_dir():
            return [item for file in _files_in(path) for item in self.read(file, None)]
        try:
            return list(self._file(path, name))
        except OSError as error:
            reason = error.strerror or str(error)
        except _BAD_HEADER:
            reason = "an array's header is damaged, or asks for more memory than there is"
        except _DAMAGE as error:
            reason = str(error)
        raise InputError(f"cannot read inputs from {str(path)!r}: {reason}")

    def _file(self, path: Path, name: str | None) -> Iterator[tuple[str, Any]]:
        data = path.read_bytes()
        refuse_lfs_pointer(data, f"the inputs file {str(path)!r}")
        kind = kind_of(path, data)
        if kind == "npy" and data.startswith(_NPY):
            yield name or self._name_for(path), np.load(io.BytesIO(data))
        elif data.startswith(b"PK"):
            yield from self._named(_arrays_in(data), name)
        elif kind == "pb":
            yield self._proto(data, path, name)
        elif kind == "parquet":
            raise ValueError("a Parquet file is a dataset, which only `planish run` takes, whole")
        elif kind in ("npy", "npz"):
            raise ValueError("it is not a NumPy file" if data else "it is empty")
        else:
            document = json_file.parse(data)
            if name is None and isinstance(document, dict):
                yield from json_file.named_values(document, self._known)
            else:
                name = name or self._name_for(path)
                yield name, json_file.value_for(document, name, self._known)

    def _named(self, arrays: dict[str, Any], name: str | None) -> Iterator[tuple[str, Any]]:
        if name is not None:
            port = self._known.get(name)
            own = [x for key, x in arrays.items() if port and self._known.get(key) is port]
            if len(arrays) > 1 and not own:
                raise ValueError(f"it holds {list(arrays)}, but no {name!r}")
            yield from ((name, x) for x in own or arrays.values())
        elif list(arrays) == ["arr_0"] and len(self._ports) == 1:
            yield self._ports[0].name, arrays["arr_0"]
        else:
            yield from arrays.items()

    def _name_for(self, path: Path) -> str:
        """A file is named after its input, unless the model has only one."""
        if path.stem not in self._known and len(self._ports) == 1:
            return self._ports[0].name
        return path.stem

    def _proto(self, data: bytes, path: Path, name: str | None) -> tuple[str, Any]:
        from planish.data.feeds import proto_file

        if name is None and (name := proto_file.name_in(data)) not in self._known:
            numbered = _NUMBERED.fullmatch(path.name)
            in_order = numbered and int(numbered[1]) < len(self._ports)
            name = self._ports[int(numbered[1])].name if numbered and in_order else None
        name = name or self._name_for(path)
        containers = self._known[name].containers if name in self._known else ()
        return name, proto_file.parse(data, containers, path.parent)


def _arrays_in(data: bytes) -> dict[str, Any]:
    """`np.load` would give one array for both "x" and "x.npy", and for a name that is repeated."""
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            if member.is_dir() or member.filename.startswith("__MACOSX/"):
                continue
            if (key := member.filename.removesuffix(".npy")) in arrays:
                raise ValueError(f"it has the array {key!r} twice")
            with archive.open(member) as file:
                if not file.peek(len(_NPY)).startswith(_NPY):  # type: ignore[attr-defined]
                    raise ValueError("it is a zip archive, but not of NumPy arrays")
                arrays[key] = np.lib.format.read_array(file)
    return arrays


def _files_in(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    found = [path for path in files if _NUMBERED.fullmatch(path.name)]
    found = found or [path for path in files if kind_of(path) == "npy"]
    if found:
        return found
    sets = [path for path in files if path.name.startswith("test_data_set_")]
    if len(sets) == 1:
        return _files_in(sets[0])
    advice = f"; name one of {[path.name for path in sets]}" if sets else ""
    raise InputError(f"the folder {str(folder)!r} has no input_N.pb or .npy files{advice}")
