"""The inner loops of matmuls keep their sums in full-width registers."""

import re
import subprocess
from unittest import mock

import pytest
from support import bfloat16_models, integer_models
from support.aarch64 import PREFIX, require
from support.kernels import MODELS

from planish.backends.cpu import lowering
from planish.executable.cpu.target import named_target
from planish.runtime.cpu.device import CpuDevice

X86_STACK = r"[xyz]mm\d.*\(%rsp|\(%rsp.*[xyz]mm\d"
# The disassembler, a full-width multiply-add, and a vector's trip to or from the stack.
SPELLINGS = {
    "x86-64-v3": ("x86_64-linux-gnu-objdump", r"vfmadd\d+ps.*%ymm", X86_STACK),
    "x86-64-v4": ("x86_64-linux-gnu-objdump", r"vfmadd\d+ps.*%zmm", X86_STACK),
    "aarch64": (f"{PREFIX}objdump", r"fmla\s+v\d+\.4s", r"\s[qds]\d+,.*\[sp"),
}
BASE_LEVELS = {
    "alderlake": "x86-64-v3",
    **dict.fromkeys(["cascadelake", "znver4", "sapphirerapids"], "x86-64-v4"),
    **dict.fromkeys(["neoverse-n1", "neoverse-v1"], "aarch64"),
}
JUMP = re.compile(r"(?:j\w+|b\.\w+|[ct]bn?z)\s.*?([0-9a-f]+) <")


def disassembly(objdump, path):
    command = [objdump, "--disassemble", "--no-show-raw-insn", path]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {int(at, 16): text for at, text in re.findall(r"^ *(\w+):\t(.*)", listing, re.M)}


def innermost_loops(objdump, path):
    lines = disassembly(objdump, path)
    for end, text in lines.items():
        if (jump := JUMP.match(text)) and (start := int(jump[1], 16)) < end:
            body = [line for at, line in lines.items() if start <= at < end]
            if not any(map(JUMP.match, body)):
                yield body


def count(pattern, lines):
    return sum(bool(re.search(pattern, line)) for line in lines)


def routines_of(level, source):
    """Return each launch's object code, and that of the routine it calls."""
    with mock.patch.object(lowering, "link", wraps=lowering.link) as link:
        [variant] = source.program(CpuDevice(1, target := named_target(level)))._variants
    objects = next(call.args[0] for call in link.call_args_list[::-1] if call.args[1] == target)
    code_at = {offset: code for code, offset in lowering.link(objects, target)[1].items()}
    launches = [launch for segment in variant.runners for launch in variant.code[segment].launches]
    return [{code_at[at] for at in (x.kernel, x.helper) if at is not None} for x in launches]


def matmul_loops(level, source, folder, multiply_add=None, share=2 / 5):
    """Return, for each loop that is mostly a matmul: multiply-adds, spills and length."""
    objdump, usual, spill = SPELLINGS[BASE_LEVELS.get(level, level)]
    multiply_add = multiply_add or usual
    require(objdump)
    loops = []
    for code in set().union(*routines_of(level, source)):
        (folder / "kernel.o").write_bytes(code)
        for body in innermost_loops(objdump, folder / "kernel.o"):
            loops.append((count(multiply_add, body), count(spill, body), len(body)))
    return [loop for loop in loops if loop[0] >= 8 and loop[0] >= share * loop[2]]


@pytest.mark.parametrize("model", ["matmul", "attention", "equal convolutions"])
@pytest.mark.parametrize("level", SPELLINGS)
def test_matmuls_do_not_spill(level, model, tmp_path):
    loops = matmul_loops(level, MODELS[model][0], tmp_path)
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
        ("neoverse-v1", r"smmla\s+v\d+\.4s"),
    ],
)
def test_integer_matmuls_use_the_integer_units(level, instruction, tmp_path):
    loops = matmul_loops(level, integer_models.MODELS["dynamic"][0], tmp_path, instruction, 1 / 4)
    assert loops
    assert not [loop for loop in loops if loop[1]]


@pytest.mark.parametrize(
    ("level", "model", "instruction"),
    [
        ("znver4", "matmul", r"vdpbf16ps.*%zmm"),
        ("znver4", "attention", r"vdpbf16ps.*%zmm"),
        ("neoverse-v1", "matmul", r"bfmmla\s+v\d+\.4s"),
        ("neoverse-v1", "attention", r"bfdot\s+v\d+\.4s"),
    ],
)
def test_bfloat16_uses_its_unit(level, model, instruction, tmp_path):
    loops = matmul_loops(level, bfloat16_models.MODELS[model][0], tmp_path, instruction, 1 / 4)
    assert loops
    assert not [loop for loop in loops if loop[1]]


@pytest.mark.parametrize(
    ("source", "instruction"),
    [
        (bfloat16_models.MODELS["matmul"][0], "tdpbf16ps"),
        (bfloat16_models.MODELS["attention"][0], "tdpbf16ps"),
        (integer_models.MODELS["dynamic"][0], "tdpbusd"),
    ],
)
def test_amx_is_configured_used_and_released(source, instruction, tmp_path):
    objdump = SPELLINGS["x86-64-v4"][0]
    require(objdump)
    used = 0
    for routines in routines_of("sapphirerapids", source):
        lines = []
        for code in routines:
            (tmp_path / "kernel.o").write_bytes(code)
            lines += disassembly(objdump, tmp_path / "kernel.o").values()
        multiplies = count(instruction, lines)
        assert multiplies % 4 == 0
        assert count("ldtilecfg", lines) == bool(multiplies) == bool(count("tilerelease", lines))
        used += multiplies
    assert used
