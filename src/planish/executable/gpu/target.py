"""What code generation needs to know of a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from planish.ir.dtypes import DType


@dataclass(frozen=True)
class Target:
    backend: str
    """Triton's name for the vendor: "cuda" or "hip"."""
    arch: int | str
    warp_size: int
    processors: int
    shared_bytes: int
    """The most shared memory that one program can have."""
    interpreted: bool = False

    @property
    def runs_ptx(self) -> bool:
        return self.backend == "cuda" and not self.interpreted

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it ends (dependent launch)."""
        return self.runs_ptx and int(self.arch) >= 90

    @property
    def float8(self) -> tuple[DType, ...]:
        """The kinds that its matrix instructions take."""
        if self.arch == "gfx942":
            return DType.float8_e4m3fnuz, DType.float8_e5m2fnuz
        has_them = self.runs_ptx and int(self.arch) >= 89
        return (DType.float8_e4m3fn, DType.float8_e5m2) if has_them else ()

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton uses its matrix instructions, which it does not before sm_80."""
        return self.backend != "cuda" or int(self.arch) >= 80

    @property
    def has_tf32(self) -> bool:
        return self.backend == "cuda" and int(self.arch) >= 80

    @property
    def has_fast_tf32(self) -> bool:
        """Whether three TF32 matmuls beat one of FMAs. On GeForce and its kin they do not."""
        return self.backend == "cuda" and self.arch in (80, 90, 100, 103)

    @property
    def copies_in_bulk(self) -> bool:
        """Whether an engine (TMA) can fetch a whole tile of a matrix."""
        return self.overlaps_launches


H100 = Target("cuda", 90, warp_size=32, processors=132, shared_bytes=227 << 10)
