"""Index-set splitting: cuts a loop where a concatenation, a padding or a roll changes its source.

Indices know their range, so within a piece the masks, minima and remainders fall away.
"""

from __future__ import annotations

from typing import NamedTuple

from planish.ir import dims, expr
from planish.ir.dims import Dim, Index
from planish.ir.expr import Apply, Expr
from planish.ir.scalar import Op
from planish.ir.terms import Term, substitute, variables_of, walk
from planish.rewrite.analysis import cost_of

_MOST_PIECES = 16
_MOST_COST = 128
"""Of all the pieces' copies of the body, which take time to compile."""


class Piece(NamedTuple):
    start: Dim
    length: Dim

    def of(self, x: Expr, index: Index) -> tuple[Expr, Dim]:
        """Return `x` within this piece, and the index that runs over it."""
        [at] = dims.fresh_indices([self.length])
        return substitute(x, {index: self.start + at}), at


def pieces_of(x: Expr, index: Index) -> list[Piece]:
    """Return the pieces of the range of `index`, in order. There may be just one."""
    whole = Piece(0, index.extent)
    done, pending, cost = list[Piece](), [whole], 0
    while pending and len(done) + len(pending) <= _MOST_PIECES:
        start, length = piece = pending.pop()
        part, at = piece.of(x, index)
        if not x.loops and isinstance(at, Index) and (cut := _first_cut(part, at)) is not None:
            pending += [Piece(start + cut, length - cut), Piece(start, cut)]
        else:
            done.append(piece)
            cost += cost_of(part)
    return [whole] if pending or cost > _MOST_COST else done


def _first_cut(x: Expr, at: Index) -> Dim | None:
    for term in walk(x, enter=lambda term: at in term.variables):
        for gap in _gaps(term, at):
            step = dims.stride_along(gap, at)
            if not isinstance(step, int) or step == 0:
                continue
            rest = gap - step * at
            cut = dims.ceildiv(-rest if step > 0 else rest + 1, abs(step))
            is_size = not dims.indices_in(variables_of(cut)) and not expr.loads_in(cut)
            if is_size and cut not in (0, at.extent) and dims.within(cut, at.extent + 1):
                return cut
    return None


def _gaps(term: Term, at: Index) -> list[Dim]:
    """Return what turns negative, or stops being so, where a term changes its formula."""
    match term:
        case dims.Min() | dims.Max():
            return [term.left - term.right]
        case dims.Mod() if 2 * dims.estimate(term.right) > dims.estimate(at.extent):
            return [term.left, term.left - term.right]
        case Apply(op=Op.lt | Op.le):
            a, b = map(expr.as_dim, term.operands)
            return [] if a is None or b is None else [a - b - (term.op is Op.le)]
    return []
