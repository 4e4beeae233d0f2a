"""The base class of sizes and expressions, which are immutable and interned (hash-consed).

So `is` compares structure, common subexpressions are found for free, and a term can key a cache.
"""

# ruff: noqa: F821 - it takes a function that is deleted after its last call for one that is missing

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from planish.system.forks import no_fork

T = TypeVar("T")

_FEWEST_SWEPT = 1 << 15


class _Table:
    """Every term, weakly. It takes a third of the time of a WeakValueDictionary."""

    def __init__(self) -> None:
        self.terms: dict[Any, weakref.ref[Any]] = {}
        self._limit = _FEWEST_SWEPT

    def add(self, key: Any, new: Term) -> Any:
        """Return `new`, unless another thread has come first."""
        with no_fork:
            if (entry := self.terms.get(key)) and (term := entry()) is not None:
                return term
            self.terms.pop(key, None)
            self.terms[key] = weakref.ref(new)
            if len(self.terms) > self._limit:
                self._sweep()
        return new

    def _sweep(self) -> None:
        """A dead term's key holds its children, which are older: so go from newest to oldest."""
        keys = list(self.terms)
        while keys:
            if self.terms[key := keys.pop()]() is None:
                del self.terms[key]
        self._limit = max(_FEWEST_SWEPT, 2 * len(self.terms))


_table = _Table()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        key = cls, fields
        if (entry := _table.terms.get(key)) and (term := entry()) is not None:
            return term
        term = type.__call__(cls, *fields)
        term.fields = fields
        return _table.add(key, term)


class Term(metaclass=_Interned):
    """A node of a size or of an expression. Plain ints stand among its children as they are."""

    fields: tuple[Any, ...]
    """What its class was called with."""
    children: tuple[Any, ...] = ()
    variables: frozenset[Any] = frozenset()
    """The symbols and indices that the term depends on."""
    reads_memory = False
    loops = False
    """Whether there is a reduction in it."""
    height = 0
    """How many levels there are below it."""

    def _adopt(self, *children: Any) -> None:
        variables, reads_memory = self.variables, self.reads_memory
        loops, height = self.loops, self.height
        for child in children:
            if not isinstance(child, int):
                if not child.variables <= variables:
                    variables = variables | child.variables if variables else child.variables
                reads_memory = reads_memory or child.reads_memory
                loops = loops or child.loops
                if child.height >= height:
                    height = child.height + 1
        self.children, self.variables = children, variables
        self.reads_memory, self.loops, self.height = reads_memory, loops, height

    def rebuild(self, children: list[Any]) -> Any:
        """Return the simplest form of this term over other children."""
        return self


def variables_of(*terms: Any) -> frozenset[Any]:
    return frozenset().union(*(term.variables for term in terms if isinstance(term, Term)))


def walk(*roots: Any, enter: Callable[[Term], bool] = lambda _: True) -> Iterator[Any]:
    """Yield each distinct term once, parents first, skipping the trees that `enter` refuses."""
    seen: set[Term] = set()
    pending = list(reversed(roots))
    while pending:
        term = pending.pop()
        if isinstance(term, Term) and term not in seen and enter(term):
            seen.add(term)
            yield term
            pending += reversed(term.children)


Visit = Callable[[Any], Any]


def rewrite(root: T, rule: Callable[[Any, Visit], Any]) -> T:
    """Rewrite from the top down.

    `rule(term, visit)` returns a replacement, or None to have the children rewritten.
    """
    done: dict[Term, Any] = {}

    def visit(term: Any) -> Any:
        if not isinstance(term, Term):
            return term
        result = done.get(term)
        if result is None:
            result = rule(term, visit)
            if result is None:
                result = with_children(term, map(visit, term.children))
            done[term] = result
        return result

    rewritten: T = visit(root)
    del visit  # It refers to itself, and would keep all it has seen until the collector came.
    return rewritten


def swapped(root: T, old: Term, new: Any) -> T:
    """Replace one term, which need not be a variable."""
    return rewrite(root, lambda term, _: new if term is old else None)


def with_children(term: Term, children: Iterable[Any]) -> Any:
    new = list(children)
    return term if all(map(operator.is_, new, term.children)) else term.rebuild(new)


def substitute(root: T, replacements: Mapping[Any, Any]) -> T:
    """Replace variables, all at once."""
    replaced = {old for old, new in replacements.items() if old is not new}
    if not isinstance(root, Term) or replaced.isdisjoint(root.variables):
        return root
    done = {old: replacements[old] for old in replaced}

    # What `rewrite` would do, spelled out: a compile spends a fifth of its time here.
    def visit(term: Any) -> Any:
        if isinstance(term, int) or replaced.isdisjoint(term.variables):
            return term
        result = done.get(term)
        if result is None:
            result = done[term] = with_children(term, map(visit, term.children))
        return result

    substituted: T = visit(root)
    del visit
    return substituted
