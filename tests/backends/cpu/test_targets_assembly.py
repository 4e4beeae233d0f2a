"""The inner loops of products keep their sums in full-width registers."""

import re
import subprocess

import pytest
from support import integer_models
from support.aarch64 import PREFIX, require
from support.kernels import MODELS

from planish.executable.cpu.target import named_target
from planish.runtime.cpu.device import CpuDevice

X86_STACK = r"[xyz]mm\d.*\(%rsp|\(%rsp.*[xyz]mm\d"
# The disassembler, a full-width multiply-add, and a vector's trip to or from the stack.
SPELLINGS = {
    "x86-64-v3": ("x86_64-linux-gnu-objdump", r"vfmadd\d+ps.*%ymm", X86_STACK),
    "x86-64-v4": ("x86_64-linux-gnu-objdump", r"vfmadd\d+ps.*%zmm", X86_STACK),
    "aarch64": (f"{PREFIX}objdump", r"fmla\s+v\d+\.4s", r"\s[qds]\d+,.*\[sp"),
}
BASE_LEVELS = {"alderlake": "x86-64-v3", "cascadelake": "x86-64-v4", "neoverse-n1": "aarch64"}
JUMP = re.compile(r"(?:j\w+|b\.\w+|[ct]bn?z)\s.*?([0-9a-f]+) <")


def innermost_loops(objdump, path):
    command = [objdump, "--disassemble", "--no-show-raw-insn", path]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    lines = {int(at, 16): text for at, text in re.findall(r"^ *(\w+):\t(.*)", listing, re.M)}
    for end, text in lines.items():
        if (jump := JUMP.match(text)) and (start := int(jump[1], 16)) < end:
            body = [line for at, line in lines.items() if start <= at < end]
            if not any(map(JUMP.match, body)):
                yield body


def count(pattern, lines):
    return sum(bool(re.search(pattern, line)) for line in lines)


def product_loops(level, source, folder, multiply_add=None, share=1 / 3):
    """Return, for each loop that is mostly a product: multiply-adds, spills and length."""
    objdump, usual, spill = SPELLINGS[BASE_LEVELS.get(level, level)]
    multiply_add = multiply_add or usual
    require(objdump)
    [variant] = source.program(CpuDevice(1, named_target(level)))._variants
    steps = [step for segment in variant.runners for step in variant.code[segment].steps]
    loops = []
    for code in {routine for step in steps for routine in (step.function, step.helper) if routine}:
        (folder / "kernel.o").write_bytes(code)
        for body in innermost_loops(objdump, folder / "kernel.o"):
            loops.append((count(multiply_add, body), count(spill, body), len(body)))
    return [loop for loop in loops if loop[0] >= 8 and loop[0] >= share * loop[2]]


@pytest.mark.parametrize("model", ["matmul", "attention", "equal convolutions"])
@pytest.mark.parametrize("level", SPELLINGS)
def test_products_do_not_spill(level, model, tmp_path):
    loops = product_loops(level, MODELS[model][0], tmp_path)
    assert loops
    assert not [loop for loop in loops if loop[1]]


@pytest.mark.parametrize(
    ("level", "instruction"),
    [
        ("x86-64-v3", r"vpmaddwd.*%ymm"),
        ("alderlake", r"vpdpbusd.*%ymm"),
        ("x86-64-v4", r"vpmaddwd.*%zmm"),
        ("cascadelake", r"vpdpbusd.*%zmm"),
        ("neoverse-n1", r"sdot\s+v\d+\.4s"),
    ],
)
def test_integer_products_use_the_integer_units(level, instruction, tmp_path):
    loops = product_loops(level, integer_models.MODELS["dynamic"][0], tmp_path, instruction, 1 / 4)
    assert loops
    assert not [loop for loop in loops if loop[1]]
