"""Formats the findings of `planish verify`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from planish.frontends.onnx.model import Node
from planish.text import table
from planish.tools.accuracy.comparison import Comparison, compare
from planish.tools.accuracy.tolerances import Tolerance
from planish.tools.accuracy.trial import Trial
from planish.tools.engines.job import Result

_HEADING = ("output", "type", "max abs", "max rel", "RMS", "cosine", "NaN", "Inf", "tolerance", "")
_MOST_NAMED = 12
_CLEAR_LEAD = 2


def comparison_table(comparisons: Sequence[Comparison]) -> str:
    return table([_HEADING, *map(_row, comparisons)], "<<>>>>>><<")


def _row(each: Comparison) -> list[str]:
    figures = ["-"] * 6
    if errors := each.errors:
        figures = [f"{x:.2e}" for x in (errors.absolute, errors.relative, errors.rms)]
        figures.append(f"{errors.cosine:.8f}")
        figures += [f"{a}/{b}" if a or b else "0" for a, b in (each.nans, each.infinities)]
    return [each.name, each.type, *figures, each.allowed, "MISMATCH" if each.faults else "ok"]


def faults_of(comparisons: Sequence[Comparison]) -> Iterator[str]:
    return (f"{each.name!r}: {fault}." for each in comparisons for fault in each.faults)


def nearer_the_truth(trial: Trial, truth: Result, reference: str) -> Iterator[str]:
    """Say for each output that differs which engine is nearer the float64 result."""
    tolerances = trial.question.tolerances(Tolerance())
    for output in trial.wrong:
        ours, theirs = (
            _distance(compare(side.outputs, truth.outputs, {output: tolerances[output]}))
            for side in (trial.ours, trial.theirs)
        )
        verdict = "neither is clearly nearer"
        if ours * _CLEAR_LEAD < theirs or theirs * _CLEAR_LEAD < ours:
            verdict = f"{'planish' if ours < theirs else reference} is nearer the truth"
        yield (
            f"{output!r}: {verdict}. Against float64, planish is off by up to {ours:.2e} "
            f"and {reference} by up to {theirs:.2e}."
        )


def _distance(comparisons: Sequence[Comparison]) -> float:
    """A wrong shape, or a NaN or an infinity too many or too few, is infinitely far off."""

    def of(each: Comparison) -> float:
        alike = all(ours == truth for ours, truth in (each.nans, each.infinities))
        if each.errors and alike:
            return each.errors.absolute
        return float("inf") if each.faults else 0.0

    return max(map(of, comparisons), default=0.0)


def named(nodes: Sequence[Node]) -> str:
    names = [f"{node.label!r} ({node.operator})" for node in nodes]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED // 2 : -_MOST_NAMED // 2] = ["..."]
    return ", ".join(names)
