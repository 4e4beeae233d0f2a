"""The IR's scalar operations and casts, as LLVM instructions on scalars or vectors."""

from __future__ import annotations

from collections.abc import Sequence

from planish.backends.cpu.codegen import maths
from planish.backends.cpu.codegen.llvm import Block, Reg, constant
from planish.ir.dtypes import DType
from planish.ir.scalar import TRANSCENDENTALS, Op

_FLOAT_ELEMENTS = {DType.float16: "half", DType.float32: "float", DType.float64: "double"}
_FLOAT_INTRINSICS = {
    Op.abs: "fabs",
    Op.floor: "floor",
    Op.ceil: "ceil",
    Op.trunc: "trunc",
    Op.rint: "rint",
    Op.sqrt: "sqrt",
}
_INSTRUCTIONS = {Op.add: "add", Op.sub: "sub", Op.mul: "mul", Op.div: "div"}
_BITWISE = {Op.and_: "and", Op.or_: "or", Op.xor: "xor"}


def element_of(dtype: DType) -> str:
    """Return the LLVM type of a value in a register."""
    return _FLOAT_ELEMENTS.get(dtype, f"i{dtype.bits}")


def stored_element_of(dtype: DType) -> str:
    return "i8" if dtype is DType.bool else element_of(dtype)


def widen(b: Block, stored: Reg, dtype: DType) -> Reg:
    """Turn what memory holds into the compute type."""
    if dtype is DType.bool:
        return b.compare("ne", stored, 0)
    if dtype is DType.bfloat16:
        return b.convert("bitcast", b.binary("shl", b.convert("zext", stored, "i32"), 16), "float")
    return b.convert("fpext", stored, element_of(dtype.compute))


def narrow(b: Block, x: Reg, dtype: DType) -> Reg:
    return b.convert("zext" if dtype is DType.bool else "fptrunc", x, stored_element_of(dtype))


def apply(b: Block, op: Op, dtype: DType, operands: Sequence[Reg]) -> Reg:
    """`dtype` is that of the operands."""
    if dtype.is_float:
        return _float_operation(b, op, operands)
    if dtype is DType.bool:
        op = {Op.add: Op.or_, Op.max: Op.or_, Op.mul: Op.and_, Op.min: Op.and_}.get(op, op)
    return _integer_operation(b, op, dtype.kind == "int", operands)


def _float_operation(b: Block, op: Op, operands: Sequence[Reg]) -> Reg:
    x, y = operands[0], operands[-1]
    if op in TRANSCENDENTALS:
        return maths.transcendental(b, op, operands)
    if op in _FLOAT_INTRINSICS:
        return b.intrinsic(_FLOAT_INTRINSICS[op], x)
    match op:
        case Op.neg:
            return b.emit(x.type, f"fneg {x}")
        case Op.rem:
            return maths.remainder(b, x, y)
        case Op.eq | Op.lt | Op.le:
            return b.compare(f"o{op}", x, y)
        case Op.min | Op.max:
            pick = b.smaller if op is Op.min else b.larger
            x, y = (y, x) if _is_number(y) else (x, y)
            result = pick(x, y)
            return result if _is_number(x) else b.select(b.compare("uno", x, x), x, result)
    return b.binary(f"f{_INSTRUCTIONS[op]}", x, y)


def _is_number(x: Reg) -> bool:
    return not x.name.startswith("%") and "0x7ff8" not in x.name and "0xfff8" not in x.name


def _integer_operation(b: Block, op: Op, signed: bool, operands: Sequence[Reg]) -> Reg:
    x, y = operands[0], operands[-1]
    sign = "s" if signed else "u"
    match op:
        case Op.floor | Op.ceil | Op.trunc | Op.rint:
            return x
        case Op.neg:
            return b.sub(0, x)
        case Op.abs:
            return b.intrinsic("smax", x, b.sub(0, x)) if signed else x
        case Op.not_:
            return b.binary("xor", x, -1)
        case Op.eq | Op.lt | Op.le:
            return b.compare("eq" if op is Op.eq else sign + op, x, y)
        case Op.min | Op.max:
            return b.intrinsic(sign + op, x, y)
        case Op.div | Op.rem:
            return _divide(b, op, signed, x, y)
        case Op.shr if signed:
            return b.binary("ashr", x, b.intrinsic("umin", y, x.type.bits - 1))
        case Op.shl | Op.shr:
            shifted = b.binary("shl" if op is Op.shl else "lshr", x, y)
            return b.select(b.compare("ult", y, x.type.bits), shifted, 0)
    return b.binary(_BITWISE.get(op) or _INSTRUCTIONS[op], x, y)


def _divide(b: Block, op: Op, signed: bool, x: Reg, y: Reg) -> Reg:
    """The processor traps on a zero divisor, and on the least integer over -1."""
    is_zero = b.compare("eq", y, 0)
    negates = b.compare("eq", y, -1) if signed else constant(0, is_zero.type)
    divisor = b.select(b.binary("or", is_zero, negates), 1, y)
    if divisor.type.lanes > 1 and divisor.type.element != "i64" and y.name.startswith("%"):
        # No vector instruction divides integers, and float64 holds these exactly.
        sign = "s" if signed else "u"
        wide = (b.convert(f"{sign}itofp", each, "double") for each in b.alike(x, divisor))
        result = b.convert(f"fpto{sign}i", b.binary("fdiv", *wide), divisor.type.element)
        result = b.sub(x, b.mul(result, divisor)) if op is Op.rem else result
    else:
        result = b.binary(("s" if signed else "u") + op, x, divisor)
    if op is Op.rem:
        return result
    return b.select(is_zero, 0, b.select(negates, b.sub(0, x), result))


def cast(b: Block, x: Reg, source: DType, to: DType) -> Reg:
    element = element_of(to)
    if to is DType.bool:
        return b.compare("une" if source.is_float else "ne", x, 0)
    if to is DType.float16:
        is_double = source is DType.float64
        single = _rounded_to_odd(b, x) if is_double else cast(b, x, source, DType.float32)
        return widen(b, narrow(b, single, to), to)
    if source.is_float and to.is_float:
        return b.convert("fpext" if to.bits > source.bits else "fptrunc", x, element)
    if source.is_float:
        return _saturated(b, x, to)
    if to.is_float:
        return b.convert("sitofp" if source.kind == "int" else "uitofp", x, element)
    grow = "sext" if source.kind == "int" else "zext"
    return b.convert("trunc" if to.bits < source.bits else grow, x, element)


def _saturated(b: Block, x: Reg, to: DType) -> Reg:
    """Few processors convert a vector to 64 bits, so only one that needs it is converted so."""
    element = element_of(to)
    fits = b.compare("olt", b.intrinsic("fabs", x), 2.0**31)
    if to is DType.uint64:
        fits = b.binary("and", fits, b.compare("oge", x, 0))
    quick = b.convert("fptosi", b.select(fits, x, 0), "i32")
    result = b.variable(b.convert("sext" if to.bits > 32 else "trunc", quick, element))
    with b.when(b.any(b.binary("xor", fits, -1))) as rare:
        wide = DType.uint64 if to is DType.uint64 else DType.int64
        (least, most), number = wide.limits, rare.select(rare.compare("uno", x, x), 0, x)
        is_over = rare.compare("oge", number, float(most))
        inside = rare.larger(rare.select(is_over, 0, number), float(least))
        whole = rare.convert("fptoui" if wide is DType.uint64 else "fptosi", inside, "i64")
        result.set(rare, rare.convert("trunc", rare.select(is_over, most, whole), element))
    return result.get(b)


def _rounded_to_odd(b: Block, x: Reg) -> Reg:
    """Return a float32 that rounds to float16 as the float64 `x` would in one step."""
    near = b.convert("fptrunc", x, "float")
    back = b.convert("fpext", near, "double")
    too_far = b.compare("ogt", b.intrinsic("fabs", back), b.intrinsic("fabs", x))
    truncated = b.sub(b.convert("bitcast", near, "i32"), b.convert("zext", too_far, "i32"))
    inexact = b.convert("zext", b.compare("one", back, x), "i32")
    return b.convert("bitcast", b.binary("or", truncated, inexact), "float")
