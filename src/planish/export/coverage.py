"""Finds, ahead of time, inputs for every variant that a program could come to compile.

A build asks questions about sizes, and all sizes that give the same answers get the same graph or
the same error. So each build settles a region of sizes, and the next is for sizes outside them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import numpy as np

from planish.errors import ModelError, PlanishError
from planish.executable.guards import Guards, TrialExample
from planish.executable.signature import Source
from planish.export.regions import Point, Region, point_outside
from planish.export.sizes import describe
from planish.ir import dims
from planish.ir.dtypes import Array
from planish.ir.expr import Value
from planish.ir.graph import Graph
from planish.ir.requirements import holds

_MOST_VARIANTS, _MOST_BUILDS, _MOST_NAMED = 16, 256, 4


class TooManyVariantsError(ModelError):
    """A library cannot take every call that the model does."""


def other_examples(source: Source, graph: Graph, guards: Guards) -> list[dict[str, Array]]:
    """Return inputs for each variant but this one. Their elements take no memory."""
    inputs, regions = graph.inputs, list[Region]([guards.conditions])
    found: list[Point] = []
    while point := point_outside(regions, inputs, found):
        trial = TrialExample(_example(inputs, point))
        if (region := _refused_region(source, trial, point)) is None:
            region = trial.guards.conditions
            found.append(point)
        regions.append(region)
        if trial.guards.fed:
            raise _too_many(f"the values of {[*trial.guards.fed]}")
        if len(found) >= _MOST_VARIANTS or len(regions) > _MOST_BUILDS:
            conditions = dict.fromkeys(x for region in regions for x in region)
            named = (describe(x, inputs) for x in islice(conditions, _MOST_NAMED))
            raise _too_many(f"whether {', '.join(named)}")
    return [_example(inputs, point) for point in found]


def _too_many(cause: str) -> TooManyVariantsError:
    return TooManyVariantsError(
        f"the model needs more than {_MOST_VARIANTS} variants, as its structure depends on "
        f"{cause}; fix sizes with --shape, or give --inputs to take only calls like that one"
    )


def _example(inputs: Sequence[Value], point: Point) -> dict[str, Array]:
    shapes = {x: [dims.evaluate(size, point) for size in x.shape] for x in inputs}
    return {x.name: np.broadcast_to(np.zeros((), x.dtype.numpy), shapes[x]) for x in inputs}


def _refused_region(source: Source, trial: TrialExample, point: Point) -> Region | None:
    """If the model does not take these sizes, return those that it refuses for the same reason."""
    try:
        graph, _ = source.build(trial)
    except PlanishError:
        return trial.guards.conditions
    for condition in (requirement.condition for requirement in graph.requirements):
        if condition.variables <= point.keys() and not holds(condition, point):
            return trial.premises(condition) | {condition: False}
    return None
