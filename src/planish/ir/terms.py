"""What sizes and expressions share: they are immutable, and equal ones are one object.

So `is` compares structure, common subexpressions are found for free, and a term can key a cache.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from planish.forks import no_fork

T = TypeVar("T")

_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        term = _interned.get(key)
        if term is None:
            with no_fork:
                term = _interned.setdefault(key, super().__call__(*fields))
                term.fields = fields
        return term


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
        self.children = children
        for child in children:
            if isinstance(child, Term):
                if not child.variables <= self.variables:
                    self.variables = self.variables | child.variables
                self.reads_memory |= child.reads_memory
                self.loops |= child.loops
                if child.height >= self.height:
                    self.height = child.height + 1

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
    return rewritten


def with_children(term: Term, children: Iterable[Any]) -> Any:
    new = list(children)
    return term if all(map(operator.is_, new, term.children)) else term.rebuild(new)


def substitute(root: T, replacements: Mapping[Any, Any]) -> T:
    """Replace variables, all at once."""
    replaced = {old for old, new in replacements.items() if old is not new}
    return rewrite(
        root,
        lambda term, _: term if replaced.isdisjoint(term.variables) else replacements.get(term),
    )
