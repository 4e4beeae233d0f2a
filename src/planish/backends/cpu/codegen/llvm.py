"""Writes LLVM IR as text, which is several times quicker than building it with llvmlite.ir.

A loop or a branch joins its parent block only when it is closed, so what is added to the parent
meanwhile comes before it. That is how invariant code is hoisted.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

_FLOAT_NAMES = {"half": "f16", "bfloat": "b16", "float": "f32", "double": "f64"}


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_NAMES

    @property
    def bits(self) -> int:
        return int(_FLOAT_NAMES.get(self.element, self.element)[1:])

    @property
    def suffix(self) -> str:
        """How it is spelled in the name of an intrinsic."""
        name = "p0" if self.element == "ptr" else _FLOAT_NAMES.get(self.element, self.element)
        return name if self.lanes == 1 else f"v{self.lanes}{name}"

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)


I32, I64, PTR, VOID = Type("i32"), Type("i64"), Type("ptr"), Type("void")


class Reg(NamedTuple):
    """An SSA value or a constant."""

    name: str
    type: Type

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(value: float, type_: Type) -> Reg:
    if type_.is_float:
        if type_.element == "float":
            [value] = struct.unpack("f", struct.pack("f", value))
        text = "0x" + struct.pack(">d", value).hex()
    else:
        text = str(int(value))
    return Reg(text if type_.lanes == 1 else f"splat ({type_.element} {text})", type_)


def sequence(values: Sequence[int], element: str) -> Reg:
    text = ", ".join(f"{element} {value}" for value in values)
    return Reg(f"<{text}>", Type(element, len(values)))


class Module:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self._functions: list[str] = []
        self._numbers = itertools.count()

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    @contextmanager
    def function(self, name: str, *parameters: Type) -> Iterator[tuple[Block, list[Reg]]]:
        """Define a function that returns nothing."""
        arguments = [Reg(f"%{self.fresh()}", type_) for type_ in parameters]
        entry = Block(self, [])
        yield entry, arguments
        head = f"define void @{name}({', '.join(map(str, arguments))}) #0 {{"
        self._functions += [head, *entry.variables, *entry.lines, "ret void", "}"]

    def __str__(self) -> str:
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
        return "\n".join([*self._functions, *self.declarations, attributes, ""])


class Block:
    """Straight-line code with whole loops and branches in it.

    Where an operation takes several operands, numbers and scalars are widened to suit the others.
    """

    def __init__(self, module: Module, variables: list[str]) -> None:
        self.module = module
        self.variables = variables
        self.lines: list[str] = []

    def emit(self, type_: Type, instruction: str) -> Reg:
        if type_ == VOID:
            self.lines.append(instruction)
            return Reg("", VOID)
        result = Reg(f"%{self.module.fresh()}", type_)
        self.lines.append(f"{result.name} = {instruction}")
        return result

    # Arithmetic

    def splat(self, x: Reg, lanes: int) -> Reg:
        if x.type.lanes == lanes:
            return x
        wide = Type(x.type.element, lanes)
        if not x.name.startswith("%"):
            return Reg(f"splat ({x})", wide)
        first = self.emit(wide, f"insertelement {wide} poison, {x}, i32 0")
        return self.shuffle(first, first, [0] * lanes)

    def alike(self, *operands: Reg | float) -> list[Reg]:
        regs = [x for x in operands if isinstance(x, Reg)]
        if len(regs) == len(operands) and len({x.type.lanes for x in regs}) == 1:
            return regs
        type_ = Type(regs[0].type.element, max(x.type.lanes for x in regs))
        return [
            self.splat(x, type_.lanes) if isinstance(x, Reg) else constant(x, type_)
            for x in operands
        ]

    def binary(self, opcode: str, a: Reg | float, b: Reg | float) -> Reg:
        x, y = self.alike(a, b)
        return self.emit(x.type, f"{opcode} {x}, {y.name}")

    def _arithmetic(self, opcode: str, a: Reg | float, b: Reg | float) -> Reg:
        x, y = self.alike(a, b)
        return self.binary("f" * x.type.is_float + opcode, x, y)

    def add(self, a: Reg | float, b: Reg | float) -> Reg:
        return self._arithmetic("add", a, b)

    def sub(self, a: Reg | float, b: Reg | float) -> Reg:
        return self._arithmetic("sub", a, b)

    def mul(self, a: Reg | float, b: Reg | float) -> Reg:
        return self._arithmetic("mul", a, b)

    def fma(self, a: Reg | float, b: Reg | float, c: Reg | float) -> Reg:
        return self.intrinsic("fmuladd", a, b, c)

    def compare(self, predicate: str, a: Reg | float, b: Reg | float) -> Reg:
        x, y = self.alike(a, b)
        opcode = "fcmp" if x.type.is_float else "icmp"
        return self.emit(x.type.of("i1"), f"{opcode} {predicate} {x}, {y.name}")

    def select(self, condition: Reg, a: Reg | float, b: Reg | float) -> Reg:
        x, y = self.alike(a, b)
        x, y = (self.splat(side, max(side.type.lanes, condition.type.lanes)) for side in (x, y))
        return self.emit(x.type, f"select {condition}, {x}, {y}")

    def larger(self, a: Reg | float, b: Reg | float) -> Reg:
        """One instruction on x86. If either float is NaN, the result is `b`."""
        return self.select(self.compare("ogt", a, b), a, b)

    def smaller(self, a: Reg | float, b: Reg | float) -> Reg:
        return self.select(self.compare("olt", a, b), a, b)

    def convert(self, opcode: str, x: Reg, element: str) -> Reg:
        to = x.type.of(element)
        return x if to == x.type else self.emit(to, f"{opcode} {x} to {to}")

    def reinterpret(self, x: Reg, element: str) -> Reg:
        """Return the same bits, as however many of another element they make."""
        to = Type(element, x.type.bits * x.type.lanes // Type(element).bits)
        return x if to == x.type else self.emit(to, f"bitcast {x} to {to}")

    def shuffle(self, a: Reg, b: Reg, picks: Sequence[int]) -> Reg:
        result = Type(a.type.element, len(picks))
        return self.emit(result, f"shufflevector {a}, {b}, {sequence(picks, 'i32')}")

    def lane_of(self, x: Reg, lane: Reg | int) -> Reg:
        lane = constant(lane, I32) if isinstance(lane, int) else lane
        return self.emit(Type(x.type.element), f"extractelement {x}, {lane}")

    def across(self, combine: Callable[[Reg, Reg], Reg], x: Reg) -> Reg:
        """Return a vector whose every lane is all the lanes of `x` combined."""
        lanes = range(x.type.lanes)
        for level in reversed(range(len(lanes).bit_length() - 1)):
            x = combine(x, self.shuffle(x, x, [lane ^ 1 << level for lane in lanes]))
        return x

    def permute(self, x: Reg, picks: Reg) -> Reg:
        """Shuffle by lanes that are known only at run time. LLVM makes one instruction of it."""
        result = Reg("poison", x.type)
        for lane in range(x.type.lanes):
            picked = self.lane_of(x, self.lane_of(picks, lane))
            result = self.emit(x.type, f"insertelement {result}, {picked}, i32 {lane}")
        return result

    # Calls

    def call(self, function: str | Reg, result: Type, *arguments: Reg) -> Reg:
        if isinstance(function, str):
            types = ", ".join(str(x.type) for x in arguments)
            self.module.declarations[f"declare {result} @{function}({types})"] = None
        name = f"@{function}" if isinstance(function, str) else function.name
        return self.emit(result, f"call {result} {name}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, *operands: Reg | float) -> Reg:
        regs = self.alike(*operands)
        return self.call(f"llvm.{name}.{regs[0].type.suffix}", regs[0].type, *regs)

    def any(self, mask: Reg) -> Reg:
        if mask.type.lanes == 1:
            return mask
        return self.call(f"llvm.vector.reduce.or.{mask.type.suffix}", Type("i1"), mask)

    def count(self, mask: Reg) -> Reg:
        """Return how many lanes are on."""
        return self.intrinsic("ctpop", self.reinterpret(mask, f"i{mask.type.lanes}"))

    # Memory

    def offset(self, pointer: Reg, count: Reg | int, element: str = "i8") -> Reg:
        if count == 0:
            return pointer
        count = constant(count, I64) if isinstance(count, int) else count
        result = Type("ptr", max(pointer.type.lanes, count.type.lanes))
        return self.emit(result, f"getelementptr {element}, {pointer}, {count}")

    def load(self, type_: Type, pointer: Reg, mask: Reg | None = None) -> Reg:
        """Load a scalar, a vector, or through a vector of pointers. Lanes that are off give 0."""
        if mask is None and pointer.type.lanes == 1:
            return self.emit(type_, f"load {type_}, {pointer}, align 1")
        name = "load" if pointer.type.lanes == 1 else "gather"
        function = f"llvm.masked.{name}.{type_.suffix}.{pointer.type.suffix}"
        zero = Reg("zeroinitializer", type_)
        return self.call(function, type_, pointer, constant(1, I32), self._mask(mask, type_), zero)

    def store(self, x: Reg, pointer: Reg, mask: Reg | None = None) -> None:
        if mask is None and pointer.type.lanes == 1:
            self.lines.append(f"store {x}, {pointer}, align 1")
        elif x.type.lanes == 1 and mask is not None:
            # A branch on data would often be mispredicted.
            self.store(x, self.select(mask, pointer, self.allocate(8)))
        else:
            name = "store" if pointer.type.lanes == 1 else "scatter"
            function = f"llvm.masked.{name}.{x.type.suffix}.{pointer.type.suffix}"
            self.call(function, VOID, x, pointer, constant(1, I32), self._mask(mask, x.type))

    def _mask(self, mask: Reg | None, type_: Type) -> Reg:
        return constant(1, type_.of("i1")) if mask is None else self.splat(mask, type_.lanes)

    def word(self, pointer: Reg, number: Reg | int, type_: Type = I64) -> Reg:
        """Load from an array of 8-byte words."""
        return self.load(type_, self.offset(pointer, number, "i64"))

    def prefetch(self, pointer: Reg) -> None:
        read, into_l2, data = (constant(flag, I32) for flag in (0, 2, 1))
        self.call("llvm.prefetch.p0", VOID, pointer, read, into_l2, data)

    def allocate(self, size: int) -> Reg:
        """Return so many bytes of the stack."""
        address = Reg(f"%{self.module.fresh()}", PTR)
        self.variables.append(f"{address.name} = alloca [{size} x i8], align 64")
        return address

    def variable(self, initial: Reg) -> Variable:
        address = Reg(f"%{self.module.fresh()}", PTR)
        self.variables.append(f"{address.name} = alloca {initial.type}")
        self.store(initial, address)
        return Variable(address, initial.type)

    # Control

    def _inner(self) -> Block:
        return Block(self.module, self.variables)

    @contextmanager
    def loop(self, start: Reg | int, stop: Reg | int, step: int = 1) -> Iterator[tuple[Block, Reg]]:
        first, last = (constant(x, I64) if isinstance(x, int) else x for x in (start, stop))
        body, counter = self._inner(), Reg(f"%{self.module.fresh()}", I64)
        yield body, counter
        following = body.binary("add nsw", counter, step)
        again = body.compare("slt", following, last)
        before, head, latch, done = (self.module.fresh() for _ in range(4))
        self.lines += [
            f"br {self.compare('slt', first, last)}, label %{before}, label %{done}",
            f"{before}:",
            f"br label %{head}",
            f"{head}:",
            f"{counter.name} = phi i64 [{first.name}, %{before}], [{following.name}, %{latch}]",
            *body.lines,
            f"br label %{latch}",
            f"{latch}:",
            f"br {again}, label %{head}, label %{done}",
            f"{done}:",
        ]

    @contextmanager
    def repeat(self) -> Iterator[tuple[Block, Variable]]:
        """Run a block at least once, and again for as long as it leaves the flag set."""
        body, flag = self._inner(), self.variable(constant(1, Type("i1")))
        yield body, flag
        again = flag.get(body)
        head, done = self.module.fresh(), self.module.fresh()
        self.lines += [f"br label %{head}", f"{head}:", *body.lines]
        self.lines += [f"br {again}, label %{head}, label %{done}", f"{done}:"]

    @contextmanager
    def either(self, condition: Reg, is_rare: bool = False) -> Iterator[tuple[Block, Block]]:
        sides = self._inner(), self._inner()
        yield sides
        then, otherwise, done = (self.module.fresh() for _ in range(3))
        odds = ', !prof !{!"branch_weights", i32 1, i32 1000}' * is_rare
        self.lines.append(f"br {condition}, label %{then}, label %{otherwise}{odds}")
        for label, side in zip((then, otherwise), sides, strict=True):
            self.lines += [f"{label}:", *side.lines, f"br label %{done}"]
        self.lines.append(f"{done}:")

    @contextmanager
    def when(self, condition: Reg, is_rare: bool = False) -> Iterator[Block]:
        with self.either(condition, is_rare) as (then, _):
            yield then


class Variable(NamedTuple):
    """A mutable value. LLVM keeps it in a register."""

    address: Reg
    type: Type

    def get(self, block: Block) -> Reg:
        return block.load(self.type, self.address)

    def set(self, block: Block, value: Reg | float) -> None:
        reg = (
            block.splat(value, self.type.lanes)
            if isinstance(value, Reg)
            else constant(value, self.type)
        )
        block.store(reg, self.address)
