"""Strided and interleaved loads and stores, done with shuffles, which beat a gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from planish.backends.cpu.codegen import arithmetic
from planish.backends.cpu.codegen.llvm import I64, Reg, Type, constant, sequence
from planish.ir import dims
from planish.ir.dims import Dim, Index
from planish.ir.expr import TRUE, Load, loads_in
from planish.ir.terms import substitute, variables_of

if TYPE_CHECKING:
    from planish.backends.cpu.codegen.scope import Scope

WIDEST_STRIDE = 4
_BEYOND_ANY_OFFSET = 1 << 61


def load_strided(scope: Scope, place: Load, stride: int) -> Reg:
    b, lanes, wanted = scope.block, scope.lanes, scope.vector(place.mask)
    lowest = min(0, stride * (lanes - 1))
    spots = [lane * stride - lowest for lane in range(lanes)]
    span = range(lanes * (1 << (abs(stride) - 1).bit_length()))
    off = constant(0, wanted.type)
    mask = b.shuffle(wanted, off, [spots.index(n) if n in spots else lanes for n in span])
    start = scope.address(place.value, place.index[0] - stride * scope.lane + lowest)
    type_ = Type(arithmetic.stored_element_of(place.value.dtype), len(span))
    whole = b.load(type_, start, scope.opaque_mask(mask))
    return arithmetic.widen(b, b.shuffle(whole, whole, spots), place.value.dtype)


def fixed_spots(offset: Dim, lane: Index) -> list[int] | None:
    """Return where each lane reads, if that is always the same element of one vector."""
    varying = terms_in(offset, lane)
    if variables_of(varying) != {lane} or loads_in(varying):
        return None
    lanes = range(dims.estimate(lane.extent))
    spots = [dims.estimate(substitute(varying, {lane: n})) for n in lanes]
    return spots if all(spot in lanes for spot in spots) else None


def load_repeated(scope: Scope, place: Load, spots: Sequence[int]) -> Reg:
    """Load lanes that share elements, as the filters of a group do. The mask is a constant."""
    b, lanes, [offset] = scope.block, range(scope.lanes), place.index
    is_on = [substitute(place.mask, {scope.lane: n}) is TRUE for n in lanes]
    picks = [spot if on else scope.lanes for spot, on in zip(spots, is_on, strict=True)]
    mask = scope.opaque_mask(sequence([int(n in picks) for n in lanes], "i1"))
    start = scope.address(place.value, offset - terms_in(offset, scope.lane))
    whole = b.load(Type("float", scope.lanes), start, mask)
    return b.shuffle(whole, constant(0, whole.type), picks)


def is_worth_picking(scope: Scope, place: Load) -> bool:
    """A masked load is usually a row's tail, where picking pays only if rows share its set-up."""
    variables = variables_of(terms_in(place.index[0], scope.lane), place.mask)
    return place.mask is TRUE or scope.home(variables).block is not scope.block


def terms_in(offset: Dim, index: Index) -> Dim:
    """Return the part of an offset that varies with an index."""
    return dims.from_terms(x for x in dims.terms_of(offset) if index in variables_of(*x[0]))


def load_scattered(scope: Scope, place: Load) -> Reg:
    """Pick floats out of two vectors, if they lie as close as those of a padded or resized row.

    How to pick them is worked out once for all the rows that the loops allow.
    """
    lanes, varying = scope.lanes, terms_in(place.index[0], scope.lane)
    start = scope.address(place.value, place.index[0] - varying)
    spots, mask = scope[varying], scope.vector(place.mask)
    home = scope.home(variables_of(varying, place.mask))
    b = home.block
    first, last = (
        b.call(f"llvm.vector.reduce.{name}.{spots.type.suffix}", I64, b.select(mask, spots, unused))
        for name, unused in (("smin", _BEYOND_ANY_OFFSET), ("smax", -_BEYOND_ANY_OFFSET))
    )
    is_near = b.compare("ult", b.sub(last, first), 2 * lanes)
    picks, reach = (b.convert("trunc", b.sub(x, first), "i32") for x in (spots, last))
    is_upper, picks = b.compare("uge", picks, lanes), b.binary("and", picks, lanes - 1)
    wanted = {
        n: home.opaque_mask(b.compare("ule", sequence(range(n, n + lanes), "i32"), reach))
        for n in (0, lanes)
    }
    type_ = Type("float", lanes)
    result = scope.block.variable(constant(0, type_))
    with scope.block.either(is_near) as (near, far):
        result.set(far, far.load(type_, far.offset(start, spots, "float"), mask))
        run = near.offset(start, first, "float")
        lower, upper = (
            near.permute(near.load(type_, near.offset(run, n, "float"), inside), picks)
            for n, inside in wanted.items()
        )
        result.set(near, near.select(mask, near.select(is_upper, upper, lower), 0))
    return result.get(scope.block)


def store_interleaved(scope: Scope, place: Load, strands: Sequence[Reg]) -> None:
    """Store up to four vectors interleaved. `place` is that of the first."""
    b, lanes, count = scope.block, scope.lanes, len(strands)
    parts = [arithmetic.narrow(b, x, place.value.dtype) for x in strands]
    parts += parts[-1:] * (WIDEST_STRIDE - count)
    pairs = [b.shuffle(parts[n], parts[n + 1], range(2 * lanes)) for n in (0, 2)]
    spots = [divmod(n, count) for n in range(count * lanes)]
    mixed = b.shuffle(pairs[0], pairs[1], [strand * lanes + lane for lane, strand in spots])
    mask = None
    if place.mask is not TRUE:
        active = scope.vector(place.mask)
        mask = b.shuffle(active, active, [lane for lane, _ in spots])
    b.store(mixed, scope.address(place.value, place.index[0] - count * scope.lane), mask)
