"""The start of a kernel that reads the length of a growing cache on the device.

The host passes in other sizes. These it cannot, for one CUDA graph serves many lengths.
"""

from __future__ import annotations

from collections.abc import Callable

from planish.backends.gpu.job import KernelJob
from planish.executable.gpu.candidates import LENGTHS
from planish.ir import dims
from planish.ir.dims import Dim


class Prologue:
    """Its arithmetic takes 64 bits, for the guards on 32-bit offsets bound only the results."""

    def __init__(self, job: KernelJob, passed_in: Callable[[Dim], str]) -> None:
        self._job, self._passed_in = job, passed_in
        self._names: dict[Dim, str] = {}
        self.lines: list[str] = []
        """They need not wait for the kernel before, for no kernel writes the lengths."""

    def size(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return f"({dim})"
        if dim not in self._names:
            text = self._text(dim)
            self._names[dim] = f"length{len(self._names)}"
            self.lines.append(f"{self._names[dim]} = {text}")
        return self._names[dim]

    def end_spare_programs(self, programs: Dim) -> None:
        """The grid suits the greatest lengths, at which even an empty kernel may have elements."""
        flags = [dims.minimum(dims.maximum(x, 0), 1) for x in self._job.varying_extents]
        if self._job.varies(count := dims.product([programs, *flags])):
            self.lines.append(f"if tl.program_id(0) >= {self.size(count)}:")
            # The next kernel waits only for this one, which so must not end before the last has.
            self.lines += ["    cuda.gdc_wait()"] * self._job.target.overlaps_launches
            self.lines.append("    return")

    def _text(self, dim: dims.Symbolic) -> str:
        if not self._job.varies(dim):
            return f"tl.cast({self._passed_in(dim)}, tl.int64)"
        if isinstance(dim, dims.Symbol):
            table = f"{self.size(LENGTHS)}.to(tl.pointer_type(tl.int64))"
            return f"tl.load({table} + {self._job.lengths.index(dim)})"
        if isinstance(dim, dims.Sum):
            terms = ([*map(self.size, atoms), self.size(scale)] for atoms, scale in dim.terms)
            return " + ".join(map(" * ".join, terms))
        left, right = map(self.size, dim.children)
        if isinstance(dim, dims.Min | dims.Max):
            return f"tl.{'minimum' if isinstance(dim, dims.Min) else 'maximum'}({left}, {right})"
        assert isinstance(dim, dims.FloorDiv | dims.Mod)
        is_positive = dims.at_most(1, dim.right)
        divisor = right if is_positive else f"tl.maximum({right}, 1)"
        rest = f"({left} % {divisor} + {divisor}) % {divisor}"
        if isinstance(dim, dims.Mod):
            return rest
        whole = left if dims.is_nonnegative(dim.left) else f"({left} - {rest})"
        return f"{whole} // {divisor}" + ("" if is_positive else f" * tl.minimum({right}, 1)")
