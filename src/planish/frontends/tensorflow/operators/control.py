"""Calls, branches, loops, and operators that only pass a value on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from planish.errors import ModelError
from planish.frontends.dataflow.importer import Scope
from planish.frontends.dataflow.model import Function, Use
from planish.frontends.tensorflow.operators.lists import Unshaped
from planish.frontends.tensorflow.registry import operator
from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.terms import variables_of
from planish.ops.builder import Tensor
from planish.ops.checks import only_size
from planish.ops.core import control
from planish.ops.core.elementwise import cast


@operator("Identity", "StopGradient", "PreventGradient", "Snapshot", "CheckNumerics")
@operator("ReadVariableOp")
def identity(x: Tensor) -> Tensor:
    return x


@operator("EnsureShape", "PlaceholderWithDefault")
def with_shape(x: Tensor, *, shape: Sequence[int] | None) -> Tensor:
    if shape is not None:
        pairs = zip(x.shape, shape, strict=False)
        fits = expr.all_of([expr.equal(size, wanted) for size, wanted in pairs if wanted >= 0])
        fits &= expr.equal(expr.position(x.rank), len(shape))
        x.graph.require(fits, "shape {} is not {}", x.shape, tuple(shape))
    return x


@operator("IdentityN")
def identities(*tensors: Tensor) -> Sequence[Tensor]:
    return tensors


@operator("PartitionedCall", "StatefulPartitionedCall")
def call(*inputs: Tensor, f: str, scope: Scope) -> list[Tensor]:
    return scope.call(f, inputs)


def _truth(x: Tensor) -> Tensor:
    """Anything but a scalar is true if it is not empty."""
    if x.rank == 0:
        return cast(x, DType.bool)
    return x.graph.map((), DType.bool, lambda: expr.less(0, x.size))


@operator("If", "StatelessIf")
def if_(
    flag: Tensor, *inputs: Tensor, then_branch: str, else_branch: str, scope: Scope
) -> list[Tensor]:
    then, otherwise = (partial(scope.call, name, inputs) for name in (then_branch, else_branch))
    return control.choose(flag.graph, control.condition_of(_truth(flag)), then, otherwise)


@operator("Switch", outputs=("output_false", "output_true"))
def switch(x: Tensor, flag: Tensor) -> list[Tensor | None]:
    """TensorFlow 1's branch. Each way that its condition goes gets a graph of its own."""
    condition = control.condition_of(flag)
    taken = x.graph.decide(condition, likely=True)
    x.graph.has_guessed_branch |= not isinstance(condition, expr.Const)
    if taken is None:
        taken = bool(x.graph.static(control.as_size(flag)))
    return [None, x] if taken else [x, None]


@operator("Merge", outputs=("output", "value_index"))
def merge(x: Tensor, *others: Tensor) -> Tensor:
    if others:
        raise ModelError("more than one of its inputs has a value")
    return x


@operator("Case", "StatelessCase")
def case(number: Tensor, *inputs: Tensor, branches: Sequence[str], scope: Scope) -> list[Tensor]:
    """A number that is out of range takes the last branch."""
    chosen = only_size(number)

    def among(first: int, end: int) -> list[Tensor]:
        if first + 1 >= end:
            return scope.call(branches[first], inputs)
        middle = (first + end) // 2
        halves = partial(among, first, middle), partial(among, middle, end)
        return control.choose(number.graph, expr.in_range([chosen], [middle]), *halves)

    return among(0, len(branches))


@operator("While", "StatelessWhile")
def while_(*inputs: Tensor, cond: str, body: str, scope: Scope) -> list[Tensor]:
    """What the body only hands on is not carried, so that weights stay weights."""
    initial = _with_shaped_lists(inputs, body, scope)
    varying = _changed_by(scope.functions[body])

    def state(carried: Sequence[Tensor]) -> list[Tensor]:
        changed = dict(zip(varying, carried, strict=True))
        return [changed.get(place, x) for place, x in enumerate(initial)]

    def goes_on(carried: Sequence[Tensor]) -> Tensor:
        [flag] = scope.call(cond, state(carried))
        return _truth(flag)

    def step(_: Dim, *carried: Tensor) -> control.Step:
        results = scope.call(body, state(carried))
        after = [results[place] for place in varying]
        return control.Step(after, go_on=goes_on(after))

    first = [initial[place] for place in varying]
    limit = control.ENDLESS * control.as_size(goes_on(first))
    return state(control.loop(scope.graph, limit, first, step)[0])


def _changed_by(body: Function) -> list[int]:
    sources = {label: Use(label) for label in body.parameters}
    for node in body.nodes:
        if node.operator == "Identity" and node.inputs and node.inputs[0].label in sources:
            sources[node.label] = sources[node.inputs[0].label]
    pairs = enumerate(zip(body.parameters, body.results, strict=True))
    return [place for place, (label, result) in pairs if sources.get(result.label) != Use(label)]


def _with_shaped_lists(inputs: Sequence[Tensor], body: str, scope: Scope) -> list[Tensor]:
    """Learn the shapes of the items of lists by building the first trip, and discarding it."""
    graph, initial = scope.graph, list(inputs)
    if not any(isinstance(x, Unshaped) for x in inputs):
        return initial
    first_inner = len(graph.symbols)
    with graph.nested():
        results = scope.call(body, inputs)
    for place, (x, result) in enumerate(zip(inputs, results, strict=True)):
        if isinstance(x, Unshaped) and not isinstance(result, Unshaped):
            if not variables_of(*result.shape[1:]).isdisjoint(graph.symbols[first_inner:]):
                raise ModelError("a list whose items' shapes depend on data is not supported")
            initial[place] = x.shaped(result.shape[1:])
    return initial
