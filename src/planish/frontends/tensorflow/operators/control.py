"""Calls, branches, loops, and operators that only pass a value on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from planish.errors import ModelError
from planish.frontends.dataflow.importer import Scope, Variable
from planish.frontends.dataflow.model import Function, Use
from planish.frontends.tensorflow.effects import CHECKS, WRITES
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


@operator("Identity", "StopGradient", "PreventGradient", "Snapshot")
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


class _Effects:
    """Carries what a branch or a loop does to variables as extra results, after its own.

    If it may fail the run, one more result is read, so that the node is never pruned.
    """

    def __init__(self, scope: Scope, functions: Sequence[str], inputs: Sequence[Tensor]) -> None:
        self._scope, self._inputs = scope, inputs
        self._variables = list({x: None for x in inputs if isinstance(x, Variable)})
        may_fail = any(_has_effects(name, scope) for name in functions)
        self._tokens = [scope.graph.constant(0, DType.int64)] if may_fail else []
        self.initial = self.current()

    def current(self) -> list[Tensor]:
        return [*(variable.current for variable in self._variables), *self._tokens]

    def take(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Set the variables from the extra tensors, and return the others."""
        own = len(tensors) - len(self.initial)
        for variable, value in zip(self._variables, tensors[own:], strict=False):
            variable.current = value
        return list(tensors[:own])

    def branch(self, name: str) -> list[Tensor]:
        self.take(self.initial)
        results = self._scope.call(name, self._inputs)
        if any(isinstance(x, Variable) for x in results):
            raise ModelError("a branch that returns a changing variable's handle is not supported")
        return [*results, *self.current()]

    def finish(self, results: Sequence[Tensor]) -> list[Tensor]:
        if self._tokens:
            self._scope.graph.sizes(results[-1])
        return self.take(results)


def _has_effects(function: str, scope: Scope) -> bool:
    return any(
        node.operator.startswith(CHECKS + WRITES)
        or any(_has_effects(name, scope) for name in node.calls)
        for node in scope.functions[function].nodes
    )


@operator("If", "StatelessIf")
def if_(
    flag: Tensor, *inputs: Tensor, then_branch: str, else_branch: str, scope: Scope
) -> list[Tensor]:
    effects = _Effects(scope, [then_branch, else_branch], inputs)
    then, otherwise = (partial(effects.branch, name) for name in (then_branch, else_branch))
    condition = control.condition_of(_truth(flag))
    return effects.finish(control.choose(flag.graph, condition, then, otherwise))


@operator("Switch", "RefSwitch", outputs=("output_false", "output_true"))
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
    chosen, effects = only_size(number), _Effects(scope, branches, inputs)

    def among(first: int, end: int) -> list[Tensor]:
        if first + 1 >= end:
            return effects.branch(branches[first])
        middle = (first + end) // 2
        halves = partial(among, first, middle), partial(among, middle, end)
        return control.choose(number.graph, expr.in_range([chosen], [middle]), *halves)

    return effects.finish(among(0, len(branches)))


@operator("While", "StatelessWhile")
def while_(*inputs: Tensor, cond: str, body: str, scope: Scope) -> list[Tensor]:
    """What the body only hands on is not carried, so that weights stay weights."""
    effects = _Effects(scope, [cond, body], inputs)
    initial = _with_shaped_lists(inputs, body, scope)
    effects.take(effects.initial)
    handles = [place for place, x in enumerate(inputs) if isinstance(x, Variable)]
    varying = [place for place in _changed_by(scope.functions[body]) if place not in handles]

    def state(carried: Sequence[Tensor]) -> list[Tensor]:
        changed = dict(zip(varying, carried, strict=True))
        return [changed.get(place, x) for place, x in enumerate(initial)]

    def goes_on(carried: Sequence[Tensor]) -> Tensor:
        [flag] = scope.call(cond, state(carried))
        return _truth(flag)

    def step(_: Dim, *carried: Tensor) -> control.LoopStep:
        results = scope.call(body, state(effects.take(carried)))
        after = [results[place] for place in varying]
        if any(isinstance(x, Variable) for x in after) or any(
            results[place] is not inputs[place] for place in handles
        ):
            raise ModelError("a loop that swaps the handles of changing variables is not supported")
        go_on = goes_on(after)
        return control.LoopStep([*after, *effects.current()], go_on=go_on)

    first = [initial[place] for place in varying]
    limit = control.ENDLESS * control.as_size(goes_on(first))
    results, _ = control.loop(scope.graph, limit, [*first, *effects.current()], step)
    return state(effects.finish(results))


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
