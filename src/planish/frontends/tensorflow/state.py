"""Sorts a model's variables into constants, temporaries, and those that last from call to call.

A variable is observed if an output or a check depends, by any path, on the value that it has when a
call begins. One that is observed and written lasts, unless all its writes are on branches. Then it
stays a constant, as a batch norm's statistics should, and a call that would write it fails.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from planish.frontends.dataflow.model import LASTING, Function, Model, Node, Use
from planish.frontends.tensorflow.effects import (
    BRANCHES,
    CALLS,
    CHECKS,
    LOOPS,
    REFERENCE_WRITES,
    WRITES,
)

TEMPORARY = "VarHandleOp"
"""The operator of a variable that is written but not observed."""

_PASSING = ("Identity", "Switch", "RefSwitch", "Merge", "PlaceholderWithDefault")


class _Source(NamedTuple):
    """What a tensor depends on: a variable's saved value, or its handle."""

    variable: str
    is_handle: bool = False


_Sources = frozenset[_Source]
_State = dict[str, _Sources]
"""What the present value of each variable depends on."""


def with_variables(model: Model, variables: Collection[str]) -> Model:
    """Mark those of the variables that may change. Writing to another is an error."""
    flow = _Flow(model.functions, variables)
    state = {name: frozenset([_Source(name)]) for name in variables}
    flow.observed |= _read(flow.run(model.main, {}, state, is_main=True), state)
    observed: set[str] = set()
    pending = {source.variable for source in flow.observed}
    while pending:  # What one call leaves in a variable, the next may show.
        observed |= pending
        pending = {source.variable for name in pending for source in state[name]} - observed
    operators = dict.fromkeys(flow.written - observed, TEMPORARY)
    operators |= dict.fromkeys((flow.always_written - flow.shared) & observed, LASTING)
    nodes = [replace(x, operator=operators.get(x.label, x.operator)) for x in model.main.nodes]
    return replace(model, main=replace(model.main, nodes=nodes))


def _read(tensors: Sequence[_Sources], state: _State) -> _Sources:
    """Return what the values of tensors depend on. A handle stands for its variable's value."""
    sources = frozenset().union(*tensors)
    return frozenset().union(*(state[x.variable] if x.is_handle else [x] for x in sources))


@dataclass
class _Flow:
    """Runs a model on sets of dependencies in place of tensors."""

    functions: Mapping[str, Function]
    variables: Collection[str]
    written: set[str] = field(default_factory=set)
    always_written: set[str] = field(default_factory=set)
    """Those with a write that is on no branch."""
    shared: set[str] = field(default_factory=set)
    """Reference variables, whose writes are not ordered among their reads."""
    observed: set[_Source] = field(default_factory=set)
    branches: int = 0
    """How many the present node is on."""

    def run(
        self, function: Function, given: Mapping[str, _Sources], state: _State, is_main: bool
    ) -> list[_Sources]:
        outputs = {label: [sources] for label, sources in given.items()}

        def of(use: Use) -> _Sources:
            made = outputs.get(use.label) or [frozenset()]
            return made[min(use.output, len(made) - 1)]

        # With TensorFlow 1's branches, any node may be on one that is not taken.
        may_skip = any(node.operator.endswith("Switch") for node in function.nodes)
        self.branches += may_skip
        for node in function.nodes:
            if is_main and node.label in self.variables:
                outputs[node.label] = [frozenset([_Source(node.label, is_handle=True)])]
                continue
            before, inputs = dict(state) if may_skip else {}, [*map(of, node.inputs)]
            deciding = _read([*map(of, node.guards)], state)
            outputs[node.label] = [x | deciding for x in self._node(node, inputs, state)]
            _join(state, [before], deciding)
        self.branches -= may_skip
        return [*map(of, function.results)]

    def _call(self, name: object, inputs: Sequence[_Sources], state: _State) -> list[_Sources]:
        if not isinstance(name, str) or name not in self.functions:
            return []  # Building the node reports it.
        given = dict(zip(self.functions[name].parameters, inputs, strict=False))
        return self.run(self.functions[name], given, state, is_main=False)

    def _node(self, node: Node, inputs: list[_Sources], state: _State) -> list[_Sources]:
        if node.operator in CALLS:
            return self._call(node.attributes.get("f"), inputs, state)
        if node.operator in BRANCHES:
            return self._branch(node, _read(inputs[:1], state), inputs[1:], state)
        if node.operator in LOOPS:
            return self._loop(node, inputs, state)
        if node.operator == "IdentityN":
            return inputs
        if node.operator in _PASSING:
            return [frozenset().union(*inputs)]
        if node.operator in CHECKS:
            self.observed |= _read(inputs, state)
        if node.operator.startswith(WRITES) and inputs:
            handles = {source for source in inputs[0] if source.is_handle}
            is_whole = node.operator == "AssignVariableOp" and len(handles) == 1
            new = _read([inputs[0] - handles, *inputs[1:]] if is_whole else inputs, state)
            state.update({handle.variable: new for handle in handles})
            names = {handle.variable for handle in handles}
            self.written |= names
            self.always_written.update(() if self.branches else names)
            self.shared.update(names if node.operator in REFERENCE_WRITES else ())
        return [_read(inputs, state)]

    def _branch(
        self, node: Node, deciding: _Sources, inputs: list[_Sources], state: _State
    ) -> list[_Sources]:
        self.observed |= deciding  # It also decides which checks run.
        states = [dict(state) for _ in node.calls]
        self.branches += 1
        results = [self._call(f, inputs, own) for f, own in zip(node.calls, states, strict=True)]
        self.branches -= 1
        state.update(states[0] if states else {})
        _join(state, states[1:])
        return [frozenset().union(*alike) for alike in zip(*results, strict=False)]

    def _loop(self, node: Node, carried: list[_Sources], state: _State) -> list[_Sources]:
        while True:
            before = carried, dict(state)
            self.observed |= _read(self._call(node.attributes.get("cond"), carried, state), state)
            after = self._call(node.attributes.get("body"), carried, state)
            carried = [old | new for old, new in zip(carried, after, strict=False)]
            _join(state, before[1:])
            if (carried, state) == before:
                return carried


def _join(state: _State, others: Sequence[_State], deciding: _Sources = frozenset()) -> None:
    """Make a state stand for the others too."""
    for other in others:
        for name, sources in other.items():
            if sources is not state[name]:
                state[name] |= sources | deciding
