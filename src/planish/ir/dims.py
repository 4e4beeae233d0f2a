"""Symbolic integers, for sizes and for indices.

A `Dim` is an int, or a polynomial in atoms: symbols, loop indices, quotients, remainders, minima
and maxima. Indices know their range, so the arithmetic of a chain of reshapes cancels out.
Divisors are never negative, and a quotient or remainder by zero is zero.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, TypeVar

from planish.ir.terms import Term, Visit, rewrite

Dim: TypeAlias = "int | Symbolic"
Shape: TypeAlias = "tuple[Dim, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
T = TypeVar("T")

_SHORTEST_STRIDED = 8

_remember = lru_cache(maxsize=1 << 15)


class Symbolic(Term):
    """A `Dim` that is not a constant."""

    text: str
    """How it prints, which also orders the terms of a sum."""
    terms: Sequence[tuple[Monomial, int]]

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return _add(self, other) if other else self
        return _add(self, other) if isinstance(other, Symbolic) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return self if other == 1 else _multiply(self, other)
        return _multiply(self, other) if isinstance(other, Symbolic) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return _subtract(self, other) if isinstance(other, Symbolic) else self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return _subtract(other, self)

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return mod(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return mod(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"whether {self} is zero is not known until run time")


class Atom(Symbolic):
    """A factor of a polynomial's term."""

    depth = 0
    """Greater than that of any atom in its bounds."""

    @property
    def terms(self) -> Sequence[tuple[Monomial, int]]:  # type: ignore[override]
        return (((self,), 1),)

    @property
    def bounds(self) -> tuple[Dim | None, Dim | None]:
        """The least and the greatest value, where known."""
        return None, None


class Symbol(Atom):
    """A size, or with `signed` any integer, that is bound at run time."""

    def __init__(self, name: str, signed: bool) -> None:
        self.text = self.name = name
        self.signed = signed
        self.variables = frozenset([self])

    @property
    def bounds(self) -> tuple[Dim | None, Dim | None]:
        return None if self.signed else 0, None


class Ranged(Atom):
    """An atom that lies in [0, extent)."""

    extent: Dim

    @property
    def bounds(self) -> tuple[Dim | None, Dim | None]:
        return 0, self.extent - 1


class Index(Ranged):
    """A loop variable. `axes` numbers a tensor's from 0; `fresh_indices` makes all others."""

    def __init__(self, number: int, extent: Dim) -> None:
        self.number = number
        self.extent = extent
        self.text = f"i{number}"
        self.depth = depth_of(extent) + 1
        self.variables = frozenset([self])


class Binary(Atom):
    """An atom made of two dims."""

    template: str

    def __init__(self, left: Dim, right: Dim) -> None:
        self.left, self.right = left, right
        self.text = self.template.format(_operand(left), _operand(right))
        self.depth = max(depth_of(left), depth_of(right)) + 1
        self._adopt(left, right)


class FloorDiv(Binary):
    template = "({} // {})"

    def rebuild(self, children: list[Any]) -> Dim:
        return floordiv(recombine(children[0]), children[1])


class Mod(Binary):
    template = "({} % {})"

    @property
    def bounds(self) -> tuple[Dim | None, Dim | None]:
        return 0, self.right - 1

    def rebuild(self, children: list[Any]) -> Dim:
        return mod(recombine(children[0]), children[1])


class Min(Binary):
    template = "min({}, {})"

    def rebuild(self, children: list[Any]) -> Dim:
        return minimum(*children)


class Max(Binary):
    template = "max({}, {})"

    def rebuild(self, children: list[Any]) -> Dim:
        return maximum(*children)


class Sum(Symbolic):
    """A polynomial that is more than one bare atom."""

    def __init__(self, terms: frozenset[tuple[Monomial, int]]) -> None:
        self.terms = sorted(terms, key=_rank)
        self._adopt(*{atom: None for atoms, _ in self.terms for atom in atoms})

    @cached_property
    def text(self) -> str:  # type: ignore[override]
        parts = [
            "*".join([atom.text for atom in atoms] + [str(scale)] * (scale != 1 or not atoms))
            for atoms, scale in self.terms
        ]
        return " + ".join(parts).replace("+ -", "- ")

    def rebuild(self, children: list[Any]) -> Dim:
        return _with_atoms(self, *children)


@_remember
def _with_atoms(old: Sum, *atoms: Dim) -> Dim:
    new = dict(zip(old.children, atoms, strict=True))
    return from_terms(
        [
            (part, times * scale)
            for factors, scale in old.terms
            for part, times in terms_of(product([new[atom] for atom in factors]))
        ]
    )


# Making dims

_FIRST_FRESH_INDEX = 100
_fresh_numbers = itertools.count(_FIRST_FRESH_INDEX)


def axes(shape: Sequence[Dim]) -> Shape:
    """Return the indices of a tensor of this shape; that of an axis of size 1 is 0."""
    return tuple(0 if size == 1 else Index(axis, size) for axis, size in enumerate(shape))


def fresh_indices(extents: Iterable[Dim]) -> Shape:
    """Like `axes`, but the indices differ from all others, so a reduction can bind them."""
    return tuple(0 if extent == 1 else Index(next(_fresh_numbers), extent) for extent in extents)


def with_item(items: Sequence[T], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position + 1 :])


def indices_in(dims: Iterable[Any]) -> tuple[Index, ...]:
    return tuple(dim for dim in dims if isinstance(dim, Index))


def extent_of(indices: Iterable[Index]) -> Dim:
    return product(index.extent for index in indices)


def terms_of(dim: Dim) -> Sequence[tuple[Monomial, int]]:
    if isinstance(dim, int):
        return (((), dim),) if dim else ()
    return dim.terms


def _constant_of(dim: Dim) -> int:
    return dict(terms_of(dim)).get((), 0)


def atoms_of(dim: Dim) -> tuple[Atom, ...]:
    return () if isinstance(dim, int) else (dim,) if isinstance(dim, Atom) else dim.children


@_remember
def depth_of(dim: Dim) -> int:
    return max((atom.depth for atom in atoms_of(dim)), default=0)


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    scales: dict[Monomial, int] = {}
    for atoms, scale in terms:
        scales[atoms] = scales.get(atoms, 0) + scale
    kept = [term for term in scales.items() if term[1]]
    if not kept:
        return 0
    if len(kept) == 1:
        atoms, scale = kept[0]
        if not atoms:
            return scale
        if scale == 1 and len(atoms) == 1:
            return atoms[0]
    return Sum(frozenset(kept))


def total(dims: Iterable[Dim]) -> Dim:
    return from_terms([term for dim in dims for term in terms_of(dim)])


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


@_remember
def _add(a: Dim, b: Dim) -> Dim:
    return from_terms((*terms_of(a), *terms_of(b)))


@_remember
def _subtract(a: Dim, b: Dim) -> Dim:
    return from_terms([*terms_of(a), *[(atoms, -scale) for atoms, scale in terms_of(b)]])


@_remember
def _multiply(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):
        return from_terms([(atoms, scale * b) for atoms, scale in terms_of(a)])
    return from_terms(
        (tuple(sorted(left + right, key=lambda atom: (atom.text, id(atom)))), m * n)
        for left, m in terms_of(a)
        for right, n in terms_of(b)
    )


def _rank(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return -len(term[0]), [atom.text for atom in term[0]]


def _operand(dim: Dim) -> str:
    return f"({dim})" if isinstance(dim, Sum) else str(dim)


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else Min(*sorted((a, b), key=str))


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else Max(*sorted((a, b), key=str))


def ceildiv(a: Dim, b: Dim) -> Dim:
    return floordiv(a + b - 1, b)


# Division


@_remember
def divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Return q and r with a = q*b + r, where q takes each term that b divides."""
    if b == 0:
        return 0, a
    (lead, lead_scale), *others = terms_of(b)
    taken, left = [], []
    for atoms, scale in terms_of(a):
        if scale % lead_scale or (rest := _without(atoms, lead)) is None:
            left.append((atoms, scale))
        elif not others:
            taken.append((rest, scale // lead_scale))
        else:
            part = from_terms([(rest, scale // lead_scale)])
            quotient, remainder = divide(a - part * b, b)
            return quotient + part, remainder
    return (from_terms(taken), from_terms(left)) if taken else (0, a)


def _without(atoms: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(atoms)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _small_remainder(a: Dim, b: Dim) -> tuple[Dim, Dim] | None:
    """Return the true quotient and remainder, if plain division gives them."""
    quotient, rest = divide(a, b)
    if isinstance(b, int):
        carry = _constant_of(rest) // b
        quotient, rest = quotient + carry, rest - carry * b
    return (quotient, rest) if rest == 0 or within(rest, b) else None


def _common_factor(a: Dim, b: Dim) -> tuple[Dim, Dim, Dim] | None:
    """Find a factor f of b with a = high*f + low and low in [0, f); return f, high and low."""
    if len(terms_of(b)) != 1:
        return None
    [(b_atoms, b_scale)] = terms_of(b)
    for atoms, scale in terms_of(a):
        shared = tuple(atom for atom in dict.fromkeys(b_atoms) if atom in atoms)
        factor = from_terms([(shared, math.gcd(scale, b_scale))])
        if atoms and factor != 1 and factor != b and (split := _small_remainder(a, factor)):
            return factor, *split
    return None


@_remember
def floordiv(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if split := _small_remainder(a, b):
        return split[0]
    quotient, rest = divide(a, b)
    if factored := _common_factor(rest, b):
        factor, high, _ = factored
        return quotient + floordiv(high, floordiv(b, factor))
    if isinstance(b, int):
        # One spelling for (n - 1) // 4 + 1, (n + 3) // 4 and ((n + 1) // 2 + 1) // 2.
        carry = _constant_of(rest) // b
        quotient, rest = quotient + carry, rest - carry * b
    if isinstance(rest, FloorDiv):
        return quotient + floordiv(rest.left, rest.right * b)
    offset = _constant_of(rest)
    if isinstance(inner := rest - offset, FloorDiv) and isinstance(inner.right, int):
        return quotient + floordiv(inner.left + offset * inner.right, inner.right * b)
    if isinstance(rest, Mod):
        count, left_over = divide(rest.right, b)
        if left_over == 0:
            return quotient + mod(floordiv(rest.left, b), count)
    return quotient + FloorDiv(rest, b)


@_remember
def mod(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    if split := _small_remainder(a, b):
        return split[1]
    _, rest = divide(a, b)
    if factored := _common_factor(rest, b):
        factor, high, low = factored
        return mod(high, floordiv(b, factor)) * factor + low
    if isinstance(rest, Mod) and divide(rest.right, b)[1] == 0:
        return mod(rest.left, b)
    return Mod(rest, b)


@_remember
def recombine(dim: Dim) -> Dim:
    """Turn (x // n)*n + x % n back into x."""

    def divisions(dim: Dim) -> int:
        return sum(isinstance(atom, FloorDiv | Mod) for atom in atoms_of(dim))

    for atom in atoms_of(dim):
        if isinstance(atom, Mod):
            slope, rest = divide(dim, atom)
            joined = rest + slope * (atom.left - floordiv(atom.left, atom.right) * atom.right)
            if divisions(joined) < divisions(dim):
                return recombine(joined)
    return dim


@_remember
def stride_along(dim: Dim, index: Index) -> Dim | None:
    """Return how much `dim` grows with each step of `index`, or None if that varies."""
    if isinstance(dim, int) or index not in dim.variables:
        return 0
    slope, rest = divide(dim, index)
    varies = any(isinstance(part, Term) and index in part.variables for part in (slope, rest))
    return None if varies else slope


# Proofs. False means "not proved", never "proved false".


def at_most(a: Dim, b: Dim) -> bool:
    return is_nonnegative(b - a)


def within(index: Dim, extent: Dim) -> bool:
    return is_nonnegative(index) and at_most(index + 1, extent)


@_remember
def is_nonnegative(dim: Dim) -> bool:
    """Replace the deepest atom by whichever of its bounds makes `dim` least, and go on."""
    if isinstance(dim, int):
        return dim >= 0
    if (least := _least_value(dim)) is not None:
        return least >= 0
    atom = max(atoms_of(dim), key=lambda atom: atom.depth)
    if atom.depth > 1 and _is_plain_size(dim) and _has_counterexample(dim):
        return False
    slope, rest = divide(dim, atom)
    rising = is_nonnegative(slope)
    if not rising and not is_nonnegative(-slope):
        return False
    if isinstance(atom, Min | Max):
        needs = all if rising == isinstance(atom, Min) else any
        return needs(is_nonnegative(slope * side + rest) for side in (atom.left, atom.right))
    if isinstance(atom, FloorDiv):
        a, b = atom.left, atom.right
        if rising and is_nonnegative(a) and is_nonnegative(rest):
            return True
        # Scaled by b; the slack of b - 1 holds because `dim` is a whole number.
        return is_nonnegative(slope * (a - b + 1 if rising else a) + rest * b + b - 1)
    bound = atom.bounds[0 if rising else 1]
    return bound is not None and is_nonnegative(slope * bound + rest)


def _least_value(dim: Symbolic) -> float | None:
    """Settle the commonest case at once: a weighted sum of symbols and of bounded indices."""
    least, is_bounded = 0, True
    for atoms, scale in dim.terms:
        if not atoms:
            least += scale
        elif len(atoms) > 1 or not isinstance(atom := atoms[0], Index | Symbol):
            return None
        elif isinstance(atom, Symbol):
            is_bounded &= scale > 0 and not atom.signed
        elif scale < 0:
            if not isinstance(atom.extent, int):
                return None
            least += scale * (atom.extent - 1)
    return least if is_bounded else -math.inf


@_remember
def _is_plain_size(dim: Dim) -> bool:
    """Tell whether it is made of symbols alone, with no divisor that could be zero."""
    if isinstance(dim, int | Symbol):
        return True
    if isinstance(dim, Ranged) or (
        isinstance(dim, FloorDiv | Mod) and not isinstance(dim.right, int)
    ):
        return False
    return all(map(_is_plain_size, dim.children))


def _has_counterexample(dim: Symbolic) -> bool:
    """A search for a proof that cannot be found takes time exponential in the count of atoms."""
    symbols = sorted(dim.variables, key=str)
    return any(
        evaluate(dim, dict(zip(symbols, itertools.cycle(sizes)))) < 0
        for sizes in ((0,), (1,), (97,), (3, 250, 41), (250, 0, 7, 1))
    )


# Values


def evaluate(dim: Dim, sizes: Mapping[Symbol, int]) -> int:
    """Return the value of a size."""
    if isinstance(dim, int):
        return dim
    if isinstance(dim, Symbol):
        return sizes[dim]
    if isinstance(dim, Sum):
        return sum(
            scale * math.prod(evaluate(atom, sizes) for atom in atoms) for atoms, scale in dim.terms
        )
    a, b = (evaluate(child, sizes) for child in dim.children)
    if isinstance(dim, Min | Max):
        return min(a, b) if isinstance(dim, Min) else max(a, b)
    return 0 if b == 0 else a // b if isinstance(dim, FloorDiv) else a % b


@_remember
def estimate(dim: Dim, typical: int = 32) -> int:
    """Return a plausible value of a size, for choices that affect only speed.

    An axis that strides have shortened, as a sound's is 320 times, was long enough to bear that.
    """

    def guessed(term: Term, visit: Visit) -> Any:
        if isinstance(term, FloorDiv) and isinstance(term.right, int):
            offset = _constant_of(term.left)
            if isinstance(term.left - offset, Symbol):
                return max((typical + offset) // term.right, min(typical, _SHORTEST_STRIDED))
        return typical if isinstance(term, Symbol | Index) else None

    if isinstance(dim, int):
        return dim
    guess = rewrite(dim, guessed)
    return guess if isinstance(guess, int) else typical
