"""Finds the conversions of bfloat16 in a kernel's expressions, and gives them quicker code."""

from __future__ import annotations

from planish.backends.cpu.codegen.llvm import I32, Block, Reg, Type, constant
from planish.ir.dtypes import DType
from planish.ir.expr import Apply, Bitcast, Cast, Expr, Select, bitcast, cast
from planish.numerics import narrow
from planish.numerics.precision import saturated

_LARGEST = float.fromhex("0x1.fep127")
_RESTORE_NON_FINITE = 0x00110011
"""For `vfixupimmps`: take the second operand where it is a NaN or an infinity."""
_SUBNORMAL = 0x20
"""The class that `vfpclassps` is to test for."""


def encoded_value(bits: Expr) -> Expr | None:
    """Return the float32 of which `bits` is the rounding, if it is one."""
    match bits:
        case Cast(operand=Select(condition=Apply(operands=(Apply(operands=(x, _)),)))):
            if x.dtype is DType.float32 and narrow.encode(x, DType.bfloat16) is bits:
                return x
    return None


def decoded_bits(x: Expr) -> Expr | None:
    """Return the bits that `x` is decoded from, if it is."""
    match x:
        case Bitcast(operand=Apply(operands=(Cast(operand=bits), _))):
            if bits.dtype is DType.uint16 and narrow.decode(bits, DType.bfloat16) is x:
                return bits
    return None


def unsaturated(x: Expr) -> Expr | None:
    """Return the value that `x` saturates, if it does."""
    is_saturated = isinstance(x, Select) and saturated(x.otherwise, DType.bfloat16) is x
    return x.children[2] if is_saturated else None


def word_of(low: Expr, high: Expr) -> Expr:
    """Put the bits of two numbers in one word, which passes for a float32."""
    return bitcast(cast(low, DType.uint32) | cast(high, DType.uint32) << 16, DType.float32)


def _converted(b: Block, x: Reg) -> Reg:
    rounded = b.call("llvm.x86.avx512bf16.cvtneps2bf16.512", x.type.of("bfloat"), x)
    return b.reinterpret(rounded, "i16")


def saturated_and_rounded(b: Block, x: Reg) -> Reg:
    """Round 16 floats for a matmul in three instructions of AVX512-BF16."""
    largest, all_lanes = constant(_LARGEST, x.type), constant(-1, Type("i16"))
    by_magnitude, current_mode = constant(2, I32), constant(4, I32)
    arguments = x, largest, by_magnitude, x, all_lanes, current_mode
    clipped = b.call("llvm.x86.avx512.mask.range.ps.512", x.type, *arguments)
    table = constant(_RESTORE_NON_FINITE, x.type.of("i32"))
    arguments = clipped, x, table, constant(0, I32), all_lanes, current_mode
    return _converted(b, b.call("llvm.x86.avx512.mask.fixupimm.ps.512", x.type, *arguments))


def rounded(b: Block, x: Reg) -> Reg:
    """Round 16 floats with AVX512-BF16. Its instruction flushes subnormals, so they go by hand."""
    bits = b.variable(_converted(b, x))
    kind = constant(_SUBNORMAL, I32)
    is_subnormal = b.call("llvm.x86.avx512.fpclass.ps.512", x.type.of("i1"), x, kind)
    with b.when(b.any(is_subnormal), is_rare=True) as rare:
        word = rare.reinterpret(x, "i32")
        odd = rare.binary("and", rare.binary("lshr", word, 16), 1)
        high = rare.binary("lshr", rare.add(rare.add(word, odd), 0x7FFF), 16)
        bits.set(
            rare, rare.select(is_subnormal, rare.convert("trunc", high, "i16"), bits.get(rare))
        )
    return bits.get(b)


def paired(b: Block, low: Reg, high: Reg) -> Reg:
    """Round two vectors of floats from 0 to 1, and interleave them. Ties round up."""
    halves = [b.reinterpret(b.add(b.reinterpret(x, "i32"), 0x8000), "i16") for x in (low, high)]
    count = halves[0].type.lanes
    picks = [side + odd for odd in range(1, count, 2) for side in (0, count)]
    return b.reinterpret(b.shuffle(halves[0], halves[1], picks), "float")
