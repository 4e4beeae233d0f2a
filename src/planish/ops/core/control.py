"""Branches and loops. A size that is not provably the same on every path gets a new symbol."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from planish.errors import ModelError, PlanishError
from planish.ir import dims, expr
from planish.ir.control import If, Loop
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import FALSE, TRUE, Const, Expr
from planish.ir.forms import Form, Pattern, form_of, tensor_form
from planish.ir.graph import Graph, Requirement
from planish.ir.terms import substitute
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import axis_of, only_element, only_size, same_size
from planish.ops.core import views

ENDLESS = (1 << 63) - 1
_MOST_STACKED = 1 << 32
"""A greater limit only stands for "no limit", and is not taken for a size."""
_MOST_UNDECIDED_AXES = 4
"""Each doubles the branches of a squeeze."""

Branch = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class LoopStep:
    """What one trip of a loop gives."""

    carried: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()
    go_on: Tensor | None = None


def condition_of(flag: Tensor) -> Expr:
    """Return a bool tensor of one element as a condition on sizes, read at run time if need be."""
    element = only_element(_checked_flag(flag))
    return expr.less(0, as_size(flag)) if element.reads_memory else element


def as_size(flag: Tensor) -> Dim:
    """Return 1 if a bool tensor of one element is true, and else 0."""
    element = expr.cast(only_element(_checked_flag(flag)), DType.int64)
    return flag.graph.sizes(flag.graph.map((), DType.int64, lambda: element), signed=False)[0]


def _checked_flag(flag: Tensor) -> Tensor:
    if flag.dtype is not DType.bool or form_of(flag.value).containers:
        raise ModelError(f"a condition must be bool, not {form_of(flag.value)}")
    return flag


def choose(graph: Builder, condition: Expr, then: Branch, otherwise: Branch) -> list[Tensor]:
    """Give the results of one branch. An error in building one is raised only if it is taken."""
    typical = substitute(condition, {size: dims.estimate(size) for size in condition.variables})
    taken = graph.decide(condition, likely=typical is TRUE)
    if taken is not None:
        graph.has_guessed_branch |= not isinstance(condition, Const)
        return list(then() if taken else otherwise())
    (first, a), (second, b) = _branch(graph, then), _branch(graph, otherwise)
    if a is None and b is None:
        raise ModelError(first.requirements[0].explain())
    forms = _joined(a or b or [], b or a or [], "its branches")
    return graph.emit(If(tuple(map(graph.value_of, forms)), condition, first, second))


def for_each_rank(x: Tensor, body: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    """Give the results of `body` on a tensor whose rank varies; it is built once for each rank."""
    graph = x.graph
    rank = only_size(graph.call("rank", [x], tensor_form(DType.int64, ()))[0])

    def ranked(shape: Pattern) -> list[Tensor]:
        return list(body(graph.call("content", [x], tensor_form(x.dtype, shape))[0]))

    def among(first: Pattern, *others: Pattern) -> list[Tensor]:
        if not others:
            return ranked(first)
        condition = expr.equal(rank, len(first))
        return choose(graph, condition, partial(ranked, first), partial(among, *others))

    return among(*form_of(x.value).shapes)


def squeeze_all(x: Tensor, start: int = 0) -> Tensor:
    """Drop every axis of size 1, from `start` on. Where data decides, the result's rank varies."""
    graph = x.graph
    conditions = {axis: expr.equal(x.shape[axis], 1) for axis in range(start, x.rank)}
    is_one = {axis: graph.decide(each, likely=False) for axis, each in conditions.items()}
    undecided = [axis for axis, one in is_one.items() if one is None]
    if ones := [axis for axis, one in is_one.items() if one]:
        return squeeze_all(views.squeeze(x, ones), start)
    if not undecided:
        return x
    if len(undecided) > _MOST_UNDECIDED_AXES:
        return views.squeeze(x)
    axis = undecided[0]
    return choose(
        graph,
        conditions[axis],
        lambda: [squeeze_all(views.squeeze(x, [axis]), axis)],
        lambda: [squeeze_all(x, axis + 1)],
    )[0]


def _branch(graph: Builder, build: Branch) -> tuple[Graph, list[Form] | None]:
    first_inner = len(graph.symbols)
    with graph.nested():
        try:
            branch = graph.finish(build(), inputs=())
        except PlanishError as error:
            failure = Requirement(FALSE, str(error).replace("{", "{{").replace("}", "}}"))
            return Graph((), (), (), requirements=(failure,)), None
    inner = set(graph.symbols[first_inner:])
    return branch, [form_of(value).without(inner) for value in branch.outputs]


def _joined(these: Sequence[Form], those: Sequence[Form], what: str) -> list[Form]:
    forms = [form for form in map(Form.join, these, those) if form is not None]
    if not len(forms) == len(these) == len(those):
        first, second = (", ".join(map(str, each)) for each in (these, those))
        raise ModelError(f"{what} must give the same types, not ({first}) and ({second})")
    return forms


def loop(
    graph: Builder, limit: Dim, initial: Sequence[Tensor], body: Callable[..., LoopStep]
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `body(index, *carried)` up to `limit` times; return what is carried and what is stacked.

    The body is built again for as long as it gives shapes other than those it was built for.
    """
    forms, before = [form_of(x.value) for x in initial], None
    while forms != before:
        first_inner = len(graph.symbols)
        index, carried = graph.symbol(), [*map(graph.value_of, forms)]
        with graph.nested(index):
            step = body(index, *(Tensor(graph, value) for value in carried))
            flags = [] if step.go_on is None else [_checked_flag(step.go_on)]
            flags = [flag for flag in flags if only_element(flag) is not TRUE]
            nested = graph.finish([*step.carried, *step.stacked, *flags], carried)
        inner = set(graph.symbols[first_inner:])
        after = [form_of(x.value).without(inner) for x in step.carried]
        forms, before = _joined(forms, after, "a loop's start and its body"), forms
    counted = not flags and dims.estimate(limit) <= _MOST_STACKED
    count = dims.maximum(limit, 0) if counted else graph.symbol()
    forms += [_stack_of(form_of(x.value).without(inner), count) for x in step.stacked]
    values, start = tuple(map(graph.value_of, forms)), tuple(x.value for x in initial)
    results = graph.emit(Loop(values, index, limit, start, nested, bool(flags)))
    return results[: len(initial)], results[len(initial) :]


def _stack_of(item: Form, count: Dim) -> Form:
    if item.containers or len(item.shapes) != 1:
        raise ModelError(f"a loop stacks tensors of one rank, not {item}")
    return tensor_form(item.dtype, (count, *item.shapes[0]))


def scan(
    initial: Sequence[Tensor],
    scanned: Sequence[Tensor],
    body: Callable[..., Sequence[Tensor]],
    count: Dim | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Loop over the first axis of `scanned`, or over its first `count` items.

    `body(*carried, *items)` returns the next carried values, and then the items to stack.
    """
    graph = scanned[0].graph
    length = scanned[0].shape[axis_of(0, scanned[0].rank)]
    for x in scanned:
        length = same_size(graph, length, x.shape[axis_of(0, x.rank)], "the scanned sizes")
    if count is not None:
        fits = expr.in_range([count], [length + 1])
        graph.require(fits, "cannot scan {} items of {}", count, length)

    def step(index: Dim, *carried: Tensor) -> LoopStep:
        items = [views.squeeze(views.strided(x, {0: (index, 1, 1)}), [0]) for x in scanned]
        results = body(*carried, *items)
        return LoopStep(results[: len(carried)], results[len(carried) :])

    return loop(graph, length if count is None else count, initial, step)
