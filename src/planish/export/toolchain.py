"""Assembles and links a library, with the assembler and the linkers that come with ziglang."""

from __future__ import annotations

import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from planish.backends.cpu.codegen.objects import compile_all
from planish.errors import PlanishError
from planish.executable.cpu.code import Image
from planish.executable.cpu.target import Target
from planish.export.module import HostModule
from planish.extras import needing
from planish.ir.dtypes import Array
from planish.system.disk import replacing
from planish.system.host import host

_STUB_BYTES = 8
"""An image has a jump of this size before the address of each function that it imports."""
_ALIGNMENT = 64


def find_tools(user: str) -> Path:
    with needing("native", user):
        import ziglang
    return Path(ziglang.__file__).with_name(f"zig{host.PROGRAM_SUFFIX}")


class Library(ABC):
    """Collects code and data in a scratch folder. Its hidden symbols start with `prefix`.

    `baseline` is what every processor of its architecture runs.
    """

    def __init__(self, tools: Path, folder: Path, baseline: Target, prefix: str) -> None:
        self._tools, self._folder, self._baseline, self._prefix = tools, folder, baseline, prefix
        self._images: dict[Image, str] = {}
        self._data_bytes = 0
        (folder / "data").touch()
        self.data = f"{prefix}_data"
        """The symbol of a word that holds the data's address, which may be far from the code."""

    def add_data(self, array: Array) -> int:
        """Return its offset. It is read-only, so the loader maps it and processes share it."""
        offset, padding = self._data_bytes, -array.nbytes % _ALIGNMENT
        with open(self._folder / "data", "ab") as file:
            file.write(array.reshape(-1).view("B").data)
            file.write(bytes(padding))
        self._data_bytes += array.nbytes + padding
        return offset

    def add_image(self, image: Image) -> str:
        """Return its symbol."""
        return self._images.setdefault(image, f"{self._prefix}_image{len(self._images)}")

    @abstractmethod
    def link(self, module: HostModule, path: Path) -> None:
        """Write the library, atomically."""

    @abstractmethod
    def _label(self, name: str) -> list[str]:
        """Define a symbol that the library does not export."""

    @abstractmethod
    def _stub(self, function: str) -> str:
        """Return the instruction by which an image calls a function of the system."""

    def _text(self) -> list[str]:
        """Return the images. Their stubs become plain jumps, so that no page of code is written."""
        lines = [".text"]
        for image, name in self._images.items():
            (self._folder / name).write_bytes(image.content)
            lines += [".p2align 12", *self._label(name)]
            start = 0
            for function, slot in sorted(image.imports, key=lambda pair: pair[1]):
                before = f'.incbin "{name}", {start}, {slot - _STUB_BYTES - start}'
                lines += [before, self._stub(function), f".org {name} + {slot}"]
                start = slot
            lines.append(f'.incbin "{name}", {start}')
        return lines

    def _compile(self, output: str, module: HostModule, target: Target) -> None:
        [code] = compile_all([str(module)], target).values()
        (self._folder / output).write_bytes(code)

    def _assemble(self, output: str, lines: Iterable[str]) -> None:
        (self._folder / "source.s").write_text("\n".join([*lines, ""]))
        self._run("clang", f"--target={self._baseline.triple}", "-c", "source.s", "-o", output)

    def _run(self, tool: str, *arguments: str) -> None:
        command = [str(self._tools), tool, *arguments]
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            raise PlanishError(f"{tool} could not build the library: {done.stderr.strip()}")

    def _deliver(self, name: str, path: Path) -> None:
        with replacing(path) as file, open(self._folder / name, "rb") as built:
            shutil.copyfileobj(built, file)
