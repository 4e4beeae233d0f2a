"""An instruction set, as data. Every kernel is generated from this description."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property

from planish.errors import InputError
from planish.executable.cpu.matmul_units import FMA, MatmulUnit, Shape, units_of
from planish.ir.dtypes import DType
from planish.system.processor import arm_features, llvm_names, request_amx
from planish.system.targets import System, system_of


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    converts_float16: bool
    units: tuple[MatmulUnit, ...] = ()
    """What it multiplies with besides FMA, the fastest first."""

    @staticmethod
    def describe(triple: str, cpu: str, features: str) -> Target:
        """`features` is LLVM's list, such as "+avx2,+fma"."""
        has = _enabled(features)
        if not triple.startswith("x86_64"):
            return Target(triple, cpu, features, 16, 32, True, units_of(has, 16))
        vector_bytes, registers = (
            (64, 32) if "avx512vl" in has else (32 if "avx" in has else 16, 16)
        )
        units = units_of(has, vector_bytes)
        return Target(triple, cpu, features, vector_bytes, registers, "f16c" in has, units)

    def __str__(self) -> str:
        return f"{self.triple} ({self.cpu})"

    def lanes(self, dtype: DType = DType.float32) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def integers(self) -> MatmulUnit:
        """The fastest unit for 8-bit integers."""
        return next((unit for unit in self.units if unit.left.is_integer), FMA)

    def unit_for(self, precision: DType) -> MatmulUnit:
        """Return the fastest unit for floats that may be rounded to `precision`."""
        return next((unit for unit in self.units if unit.left is precision), FMA)

    def without(self, shape: Shape) -> Target:
        return replace(self, units=tuple(unit for unit in self.units if unit.shape is not shape))

    @property
    def system(self) -> System:
        return system_of(self.triple)

    def has(self, feature: str) -> bool:
        return feature in _enabled(self.features)

    @cached_property
    def runs_here(self) -> bool:
        host = host_target()
        # LLVM lists every feature of an x86, but a named ARM core implies more than it lists.
        is_listed = self.triple.startswith("x86_64") or self.cpu in (_PLAIN_ARM, host.cpu)
        same_system = _system(self.triple) == _system(host.triple) and self.system is host.system
        return same_system and is_listed and _enabled(self.features) <= _enabled(host.features)

    def on_host(self) -> Target:
        """Return the same tiles and layouts, in the host's instructions."""
        host = host_target()
        portable = replace(self, units=tuple(unit.modelled for unit in self.units))
        return replace(portable, triple=host.triple, cpu=host.cpu, features=host.features)


@cache
def _enabled(features: str) -> frozenset[str]:
    return frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))


def _system(triple: str) -> tuple[str, bool]:
    return triple.split("-")[0].replace("arm64", "aarch64"), "linux" in triple


@cache
def host_target() -> Target:
    triple, cpu, features = llvm_names()
    triple = triple.replace("arm64", "aarch64")
    if triple.startswith("aarch64"):
        features = ",".join([features, *(f"+{name}" for name in arm_features())])
    if "+amx-tile" in features and not request_amx():
        features = features.replace("+amx-", "-amx-")
    return Target.describe(triple, cpu, features)


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_WINDOWS = "x86_64-pc-windows-msvc"
_PLAIN_ARM = "cortex-a72"
"""ARMv8.0. LLVM schedules "generic" for an in-order core, which makes the largest tile spill."""
_NEON = "+neon,-aes,-crc,-sha2"
_V1 = "+sse,+sse2"
_V2 = f"{_V1},+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt"
_V3 = f"{_V2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe"
_V4 = f"{_V3},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
_BF16 = f"{_V4},+avx512vnni,+avx512bf16"
_NAMED = {
    (_X86, "x86-64", _V1): "x86-64 x86_64",
    (_X86, "x86-64-v2", _V2): "x86-64-v2 nehalem westmere",
    (_X86, "sandybridge", f"{_V2},+avx"): "sandybridge ivybridge",
    (_X86, "x86-64-v3", _V3): "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3",
    (_X86, "x86-64-v3", f"{_V3},+avxvnni"): "alderlake",
    (_X86, "x86-64-v4", _V4): "x86-64-v4 skylake-avx512",
    (_X86, "x86-64-v4", f"{_V4},+avx512vnni"): "cascadelake icelake-server",
    (_X86, "x86-64-v4", _BF16): "cooperlake znver4 znver5",
    (_X86, "x86-64-v4", f"{_BF16},+amx-tile,+amx-bf16,+amx-int8"): "sapphirerapids emeraldrapids "
    "graniterapids",
    (_ARM, _PLAIN_ARM, _NEON): "aarch64 arm64 cortex-a53 cortex-a72",
    (_ARM, _PLAIN_ARM, f"{_NEON},+dotprod"): "cortex-a55 cortex-a76 neoverse-n1",
    (_ARM, _PLAIN_ARM, f"{_NEON},+dotprod,+bf16,+i8mm"): "neoverse-n2 neoverse-v1 neoverse-v2",
}
"""A processor stands for its level, so that the code runs on every other of that level."""


def named_target(name: str) -> Target:
    """`name` is "native", a level, a processor, or a triple, which means the lowest level."""
    if name == "native":
        return host_target()
    architecture, is_linux = _system(name)
    if architecture == "x86_64" and "windows" in name:
        return replace(named_target("x86-64"), triple=_WINDOWS)
    for description, names in _NAMED.items():
        if (architecture if is_linux else name) in names.split():
            triple, *rest = description
            # A level or a processor means this machine's system, if it is of that architecture.
            is_here = not is_linux and _system(triple)[0] == _system(host_target().triple)[0]
            return Target.describe(host_target().triple if is_here else triple, *rest)
    known = ", ".join(" ".join(_NAMED.values()).split())
    raise InputError(f"unknown target {name!r}; expected native, a triple, or one of {known}")
