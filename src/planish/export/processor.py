"""Generates the test of whether the processor, and the system, can run a target's code."""

from __future__ import annotations

from collections.abc import Callable

from planish.backends.cpu.codegen.llvm import I32, I64, VOID, Block, Reg, Type, constant
from planish.executable.cpu.target import Target
from planish.export.module import NULL, HostModule, word

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x8000_0000
_X86 = {
    # CPUID's leaf, subleaf and register, and the bits of what LLVM may use unasked.
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22}
    | {"popcnt": 23, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "adx": 19}
    | {"avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11}
    | {"avx512bitalg": 12, "avx512vpopcntdq": 14},
    (7, 0, _EDX): {"amx-bf16": 22, "avx512fp16": 23, "amx-tile": 24, "amx-int8": 25},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, _EDX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, "avx10.1": 19}
    | {"egpr": 21},
    (_EXTENDED + 1, 0, _ECX): {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
}
_OSXSAVE = 27
_SAVED_STATE = {"avx": 0x6, "avx512f": 0xE0, "amx-tile": 0x6_0000, "egpr": 0x8_0000}
"""The bits of XCR0 by which the system says that it saves these registers."""
_ARM = {
    # AT_HWCAP and AT_HWCAP2.
    16: {"lse": 8, "fullfp16": 9, "dotprod": 20, "sve": 22},
    26: {"sve2": 1, "i8mm": 13, "bf16": 14},
}

_CPUID = """
    mov %{2}, %r9
    mov %{0}, %eax
    mov %{1}, %ecx
    mov %rbx, %r8
    cpuid
    mov %eax, (%r9)
    mov %ebx, 4(%r9)
    mov %ecx, 8(%r9)
    mov %edx, 12(%r9)
    mov %r8, %rbx
    ret
"""
"""`void cpuid(leaf, subleaf, registers)`, with places for the registers of its arguments."""
_XCR0 = "xor %ecx, %ecx; xgetbv; ret"


def x86_routines(prefix: str, label: Callable[[str], list[str]], *arguments: str) -> list[str]:
    """Return, as assembly, what LLVM's IR has no instruction for."""
    return [*label(f"{prefix}_cpuid"), _CPUID.format(*arguments), *label(f"{prefix}_xcr0"), _XCR0]


def is_x86(target: Target) -> bool:
    return target.triple.startswith("x86_64")


def needed_features(target: Target) -> list[str]:
    tables = _X86.values() if is_x86(target) else _ARM.values()
    return [name for bits in tables for name in bits if target.has(name)]


def missing_feature(module: HostModule, b: Block, target: Target, prefix: str) -> Reg:
    """Return the name of something that the target needs and this machine lacks, or null."""
    missing = b.variable(NULL)

    def require(found: Reg, masks: dict[str, int]) -> None:
        for name, mask in masks.items():
            if target.has(name):
                has = b.compare("eq", b.binary("and", found, mask), mask)
                missing.set(b, b.select(has, missing.get(b), module.text(name)))

    def masks(bits: dict[str, int]) -> dict[str, int]:
        return {name: 1 << bit for name, bit in bits.items()}

    if not is_x86(target):
        for key, bits in _ARM.items():
            require(b.call("getauxval", I64, word(key)), masks(bits))
        return missing.get(b)

    registers = b.allocate(16)

    def cpuid(leaf: int, subleaf: int, register: int) -> Reg:
        b.call(f"{prefix}_cpuid", VOID, word(leaf), word(subleaf), registers)
        return b.convert("zext", b.load(I32, b.offset(registers, 4 * register)), "i64")

    state = b.variable(word(0))
    with b.when(b.convert("trunc", b.binary("lshr", cpuid(1, 0, _ECX), _OSXSAVE), "i1")) as saves:
        state.set(saves, saves.convert("zext", saves.call(f"{prefix}_xcr0", I32), "i64"))
    require(state.get(b), _SAVED_STATE)
    for (leaf, subleaf, register), bits in _X86.items():
        exists = b.compare("uge", cpuid(leaf & _EXTENDED, 0, _EAX), leaf)
        require(b.select(exists, cpuid(leaf, subleaf, register), 0), masks(bits))
    if target.has("amx-tile"):
        is_granted = b.variable(constant(1, Type("i1")))
        with b.when(b.compare("eq", missing.get(b), NULL)) as asking:
            is_granted.set(asking, module.request_amx(asking))
        require(b.convert("zext", is_granted.get(b), "i64"), {"amx-tile": 1})
    return missing.get(b)
