"""C programs build against a library and run, on other processors too."""

import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.aarch64 import PREFIX, require
from support.c_library import CONTROL, LAYER, WEIGHT, written

from planish.executable.cpu.target import named_target
from planish.executable.signature import Port
from planish.export.header import header_text

EXAMPLE = Path(__file__).parents[2] / "examples/run_library.c"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's levels")


def execute(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_names_are_escaped_in_the_header(tmp_path):
    name = 'a */ #error "x" /* ??/\n\\'
    port = Port(name, np.dtype("f"), (name, 4))
    (tmp_path / "odd.h").write_text(header_text("odd", ["x86-64"], [port], [port]))
    strict = "-std=c99", "-Wall", "-Werror", "-pedantic", "-fsyntax-only"
    execute("gcc", *strict, tmp_path / "odd.h")


def example_output(folder, compiler="gcc"):
    options = "-I", folder, "-L", folder, f"-Wl,-rpath,{folder}", "-lmodel", "-lm", "-pthread"
    execute(compiler, "-Wall", "-Werror", EXAMPLE, *options, "-o", folder / "example")
    return folder / "example"


def assert_example_prints(text):
    x = np.float32([[1, -2, 3, -4], [5, 6, -7, 8]])
    assert [*map(float, text.split())] == np.maximum(x @ WEIGHT, 0).ravel().tolist()


@pytest.mark.parametrize("output", ["libmodel.so", "libmodel.so.1", "libmodel.a"])
def test_the_example(cli, tmp_path, output):
    (tmp_path / "model.onnx").write_bytes(LAYER)
    assert cli("compile", "model.onnx", "-o", output).status == 0
    if output.endswith(".1"):
        (tmp_path / "libmodel.so").symlink_to(output)
    assert_example_prints(execute(example_output(tmp_path)))


def test_the_example_on_aarch64(tmp_path):
    require("qemu-aarch64", f"{PREFIX}gcc")
    written(tmp_path / "libmodel.so", LAYER, "aarch64", "neoverse-v1")
    example = example_output(tmp_path, f"{PREFIX}gcc")
    for cpu in "cortex-a53", "max":
        qemu = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu
        assert_example_prints(execute(*qemu, example))


@on_x86
def test_the_best_level_that_runs_is_picked(tmp_path):
    require("qemu-x86_64")
    written(tmp_path / "libmodel.so", LAYER, "x86-64-v2", "sapphirerapids", "x86-64-v3")
    example = example_output(tmp_path)
    for cpu in "Nehalem", "Haswell":
        assert_example_prints(execute("qemu-x86_64", "-cpu", cpu, example))
    old = subprocess.run(["qemu-x86_64", "-cpu", "core2duo", example], capture_output=True)
    assert old.returncode == 1
    assert b"this processor lacks" in old.stderr


@on_x86
def test_closing_gives_everything_back(tmp_path):
    """LeakSanitizer sees each block that the libraries allocate."""
    target = "x86-64-v3" if named_target("x86-64-v3").runs_here else "x86-64"
    first = written(tmp_path / "libfirst.a", LAYER, target)
    second = written(tmp_path / "libsecond.a", CONTROL, target)
    source, program = Path(__file__).with_name("cycles.c"), tmp_path / "cycles"
    execute("gcc", "-fsanitize=leak", "-I", tmp_path, source, first, second, "-lm", "-o", program)
    execute(program, 30)


@on_x86
def test_a_dll_is_cross_compiled_and_needs_only_windows(cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(CONTROL)
    assert cli("compile", "model.onnx", "-o", "model.dll", "--target", "x86-64-v3").status == 0
    assert {path.suffix for path in tmp_path.glob("model.*")} == {".onnx", ".dll", ".lib", ".h"}
    listing = execute("objdump", "-p", tmp_path / "model.dll")
    assert {*re.findall(r"DLL Name: (\w+)", listing)} == {"kernel32", "ntdll", "ucrtbase"}
    exported = re.findall(r"\] .*\bmodel_(\w+)", listing)
    assert exported == ["close", "error", "input", "open", "output", "run"]
