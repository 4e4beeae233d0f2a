"""Writes one Triton function. Each value is computed once, outside every loop it can be."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from planish.backends.gpu.codegen.arithmetic import hides_last_bits, type_name
from planish.backends.gpu.codegen.lengths import Prologue
from planish.backends.gpu.job import KernelJob
from planish.executable.gpu.candidates import AHEAD, LENGTHS, Matrix, Routine, TritonSource
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Value

_MOST_PREFETCHED = 1 << 16
"""By one program."""


@dataclass(eq=False)
class Block:
    """The body of the function, of a loop or of a branch."""

    depth: int = 0
    lines: list[str] = field(default_factory=list)
    known: dict[str, Tile] = field(default_factory=dict)

    def do(self, template: str, *operands: object) -> None:
        self.lines.append(template.format(*operands))

    @contextmanager
    def nested(self, header: str, *operands: object) -> Iterator[Block]:
        """Its text is added last, so what is hoisted out of it meanwhile comes before it."""
        inner = Block(self.depth + 1)
        yield inner
        self.do(header + ":", *operands)
        self.lines += ["    " + line for line in inner.lines]


@dataclass(frozen=True)
class Tile:
    """A value in generated code: a scalar, or a matrix whose sides are powers of two."""

    name: str
    shape: tuple[int, ...]
    block: Block

    def __str__(self) -> str:
        return self.name

    def inside(self, block: Block) -> Tile:
        """Keep what is made of this value from being hoisted out of `block`."""
        return replace(self, block=block)


def in_memory(dtype: DType) -> DType:
    return DType.uint8 if dtype is DType.bool else dtype


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def powers_in(count: int) -> list[int]:
    return [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]


def common_shape(*operands: object) -> tuple[int, ...]:
    shapes = [x.shape for x in operands if isinstance(x, Tile) and x.shape]
    return tuple(map(max, zip(*shapes, strict=True)))


class Writer:
    def __init__(self, job: KernelJob, scratch: DType = DType.float32) -> None:
        self.job = job
        self.body = Block()
        self.index_type = type_name(job.index_type)
        self.hides_last_bits = hides_last_bits(job.kernel)
        self.reductions: dict[object, Tile] = {}
        self._scratch = scratch
        self._sizes: dict[Dim, str] = {}
        self._prologue = Prologue(job, self._passed_in)
        self._names = (f"v{number}" for number in itertools.count())
        self._matrices: dict[Matrix, str] = {}
        self._has_waited = False
        self.streamed: Container[Value] = ()
        """The buffers that are read once, and so should not push others out of the L2 cache."""

    def block_of(self, *operands: object) -> Block:
        blocks = (x.block for x in operands if isinstance(x, Tile))
        return max(blocks, key=lambda block: block.depth, default=self.body)

    def literal(self, value: object) -> Tile:
        return Tile(str(value), (), self.body)

    def let(self, template: str, *operands: object, shape: tuple[int, ...] | None = None) -> Tile:
        """Name a value that depends on nothing but its operands."""
        block, text = self.block_of(*operands), template.format(*operands)
        if text not in block.known:
            shape = common_shape(*operands) if shape is None else shape
            block.known[text] = self.variable(block, text, shape)
        return block.known[text]

    def condition(self, template: str, first: Tile, *others: object) -> Tile:
        """Like `let`, for a comparison. Triton's interpreter mistypes that of two scalars."""
        result = self.let(template, first, *others)
        if self.job.target.interpreted and not result.shape:
            yes, no = (self.let("tl.full((), {}, tl.int1)", bit) for bit in (1, 0))
            return self.let("tl.where({}, {}, {})", result, yes, no)
        return result

    def variable(self, block: Block, text: str, shape: tuple[int, ...]) -> Tile:
        """Name a value that may be assigned again."""
        tile = Tile(next(self._names), shape, block)
        block.lines.append(f"{tile} = {text}")
        return tile

    def filled(self, block: Block, shape: tuple[int, ...], value: object, dtype: DType) -> Tile:
        return self.variable(block, f"tl.full({shape}, {value}, {type_name(dtype)})", shape)

    def broadcast(self, tile: Tile, shape: tuple[int, ...]) -> Tile:
        if tile.shape == shape:
            return tile
        return self.let("tl.broadcast_to({}, {})", tile, shape, shape=shape)

    def transposed(self, tile: Tile) -> Tile:
        return self.let("{}.T", tile, shape=tile.shape[::-1])

    def lanes(self, count: int, axis: int) -> Tile:
        """Return 0, 1, 2 and so on, down the rows (axis 0) or along the columns (axis 1)."""
        text = f"tl.arange(0, {count})" + ("[None, :]" if axis else "[:, None]")
        text += ".to(tl.int64)" * self.job.wide
        return self.let(text, shape=(1, count) if axis else (count, 1))

    def size(self, dim: Dim) -> Tile:
        """Return a size. The host works it out, unless it depends on a growing cache's length."""
        name = self._prologue.size(dim) if self.job.varies(dim) else self._passed_in(dim)
        return self.as_index(self.literal(name))

    def _passed_in(self, dim: Dim) -> str:
        return self._sizes.setdefault(dim, f"size{len(self._sizes)}")

    def matrix(self, matrix: Matrix) -> str:
        """Return the name of a tensor descriptor, which is about to be used."""
        self.wait_for_memory()
        return self._matrices.setdefault(matrix, f"matrix{len(self._matrices)}")

    def as_index(self, x: Tile) -> Tile:
        return self.let("tl.cast({}, {})", x, self.index_type)

    @contextmanager
    def loop(self, block: Block, start: object, stop: object, **options: int) -> Iterator[Tile]:
        """The options are those of `tl.range`."""
        name, settings = next(self._names), "".join(f", {k}={v}" for k, v in options.items())
        steps = f"{'tl.' * bool(options)}range({start}, {stop}{settings})"
        with block.nested("for {} in {}", name, steps) as body:
            yield self.as_index(Tile(name, (), body))

    @contextmanager
    def persistent_loop(self, count: Tile, programs: Tile, *, overlapped: bool) -> Iterator[Tile]:
        """Loop over this program's share of `count` tiles.

        If `overlapped`, Triton merges it with the loop inside, so a tile's loads start early.
        """
        name = next(self._names)
        header = "for {} in tl.range(tl.program_id(0), {}, {}, flatten={})"
        with self.body.nested(header, name, count, programs, overlapped) as body:
            yield self.as_index(Tile(name, (), body))

    def wait_for_memory(self) -> None:
        """Call before any access. What comes earlier overlaps with the previous kernel."""
        if self.job.target.overlaps_launches and not self._has_waited:
            self.body.lines += ["cuda.gdc_wait()", "cuda.gdc_launch_dependents()"]
        self._has_waited = True

    def finish(
        self, programs: Dim, warps: int, stages: int = 1, *, prefetches: bool = True
    ) -> Routine:
        if prefetches and self.job.target.overlaps_launches:
            self._prefetch(programs)
        self._prologue.end_spare_programs(programs)
        buffers: Sequence[DType] = [in_memory(value.dtype) for value in self.job.kernel.buffers]
        parameters = [
            *(f"buffer{slot}" for slot in range(len(buffers))),
            *("scratch", "ahead", "fault"),
            *self._sizes.values(),
            *self._matrices.values(),
        ]
        lines = f"def kernel({', '.join(parameters)}):", *self._prologue.lines, *self.body.lines
        text = "\n    ".join(lines) + "\n"
        pointers = (*buffers, self._scratch, DType.uint8, DType.int32)
        sizes = tuple(DType.int64 if x is LENGTHS else self.job.index_type for x in self._sizes)
        blocks = tuple((matrix.dtype, matrix.block) for matrix in self._matrices)
        source = TritonSource(text, pointers, sizes, blocks, warps, stages)
        return Routine(source, programs, tuple(self._sizes), tuple(self._matrices))

    def _prefetch(self, programs: Dim) -> None:
        """Each program begins by asking for its share of the weights that are needed next."""
        share = dims.minimum(dims.ceildiv(AHEAD, programs * 128) * 128, _MOST_PREFETCHED)
        count = len(self.body.lines)
        self.body.do("lanes.prefetch(ahead, {}, {})", self.size(AHEAD), self.size(share))
        self.body.lines = self.body.lines[count:] + self.body.lines[:count]
