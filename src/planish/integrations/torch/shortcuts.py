"""Repeats a call with no checks, for arguments that have the fingerprint of an earlier one's.

A small model takes a GPU a few hundred microseconds, and each call in Python one or two.
"""

from __future__ import annotations

import operator
from bisect import bisect
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch

from planish.errors import PlanishError
from planish.frontends.torch.region import IntegerInput, TensorInput
from planish.integrations.torch.fingerprints import Watch, fingerprint_of
from planish.integrations.torch.results import is_as_stored
from planish.integrations.torch.samples import Samples
from planish.integrations.torch.sharing import lent
from planish.integrations.torch.signature import BoundProgram, Signature
from planish.integrations.torch.stamps import Tensors
from planish.runtime.straight import Run, picker

Shortcut = Callable[[Tensors], list[Any] | None]
"""Takes a tuple that has the arguments among others. Returns None if the call needs its checks."""


def key_function(
    signature: Signature, places: Sequence[int], weights: Watch
) -> Callable[[Tensors], object]:
    """Calls with equal keys can share a shortcut. A key is 0 if there is no telling."""
    watches = [Watch.alignment] * signature.weights.start
    watches += [weights] * len(signature.weights) + [Watch.address] * len(signature.state)
    inputs = [*zip(signature.inputs, places, watches, strict=True)]
    fingerprint = fingerprint_of({at: x for each, at, x in inputs if isinstance(each, TensorInput)})
    if not (sizes := [at for each, at, _ in inputs if isinstance(each, IntegerInput)]):
        return fingerprint
    sizes_in = operator.itemgetter(*sizes)
    return lambda values: (found := fingerprint(values)) and (found, sizes_in(values))


def shortcut_for(
    signature: Signature,
    bound: BoundProgram,
    places: Sequence[int],
    values: Tensors,
    in_place: Set[int],
) -> Shortcut | None:
    """`in_place` says which of the state a call with these values has updated where it lies."""
    arguments, fed = tuple(values[at] for at in places), signature.fed_to(bound)
    pairs = zip(
        signature.tensor_inputs(signature.state), arguments[signature.state.start :], strict=True
    )
    borrowed = {each.port.name: lent(each, x, signature.place) for each, x in pairs}
    if any(x is None for x in borrowed.values()):
        return None
    feeds, names = signature.feeds(arguments, fed), [*borrowed]
    state = {name: signature.adopt(x) for name, x in borrowed.items()}
    run = bound.program._updating(feeds | state, {names[at] for at in in_place})
    if run is None:
        return None
    if all(x is arguments[at] for at, x in zip(fed, feeds.values(), strict=True)):
        inputs_in = picker([places[at] for at in fed])
    else:
        inputs_in = _adopting(signature, [(signature.inputs[at].feed, places[at]) for at in fed])
    if state:
        state_in = picker([places[at] for at in signature.state])
        call = _updating(signature, run, inputs_in, state_in, [*state.values()], in_place)
    else:
        call = _plain(signature, run, inputs_in)
    for samples in bound.samples:
        call = _sampling(call, samples, starts_early=signature.is_gpu and not state)
    return call


def _adopting(signature: Signature, feeders: Sequence[tuple[Any, int]]) -> Callable[[Any], Any]:
    adopt = signature.adopt
    return lambda values: [adopt(feed(values[at])) for feed, at in feeders]


def _plain(signature: Signature, run: Run, inputs_in: Callable[[Any], Any]) -> Shortcut:
    if signature.is_gpu and all(is_as_stored(x, signature.place) for x in signature.results):
        return lambda values: run(inputs_in(values))
    restorers = signature.restorers
    return lambda values: [*map(operator.call, restorers, run(inputs_in(values)))]


def _updating(
    signature: Signature,
    run: Run,
    inputs_in: Callable[[Any], Any],
    state_in: Callable[[Any], Any],
    borrowed: Sequence[Any],
    in_place: Set[int],
) -> Shortcut:
    """`run` has the state that it updates in place. The rest is fed, and copied back."""
    count, restorers, span_of = signature.count, signature.restorers, signature.device.memory.span
    copied = [at for at in range(len(borrowed)) if at not in in_place]
    others = [borrowed[at] for at in copied]
    spans = filter(None, (span_of(borrowed[at]) for at in in_place))
    edges = sorted(edge for start, size in spans for edge in (start, start + size))

    def call(values: Tensors) -> list[Any] | None:
        inputs = inputs_in(values)
        for start, size in filter(None, map(span_of, inputs)):
            if (before := bisect(edges, start)) % 2 or before < bisect(edges, start + size - 1):
                return None  # An input lies in what the call would overwrite.
        stored, state = run([*inputs, *others]), state_in(values)
        torch._C._increment_version(state)
        for at in copied:
            state[at].copy_(restorers[count + at](stored[count + at]))
        return [*map(operator.call, restorers[:count], stored)]

    return call


def _sampling(call: Shortcut, samples: Samples, *, starts_early: bool) -> Shortcut:
    """A GPU may start on a program that changes nothing, while the samples are read."""
    start, are_same = samples.start, samples.are_same

    def after(values: Tensors) -> list[Any] | None:
        start()
        return call(values) if are_same() else None

    def meanwhile(values: Tensors) -> list[Any] | None:
        start()
        try:
            results = call(values)
        except PlanishError:  # Stale weights may be the cause.
            return None
        return results if are_same() else None

    return meanwhile if starts_early else after
