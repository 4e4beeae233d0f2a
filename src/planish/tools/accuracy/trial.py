"""Runs planish and a reference on the same model, and compares them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from planish.executable.signature import Feeds, Source
from planish.frontends import read
from planish.ir.dtypes import DType
from planish.ir.graph import Graph
from planish.jit.compiler import precision_for
from planish.tools.accuracy.comparison import Comparison, compare, mismatched
from planish.tools.accuracy.tolerances import Tolerance, tolerances_for
from planish.tools.engines.catalogue import ENGINES
from planish.tools.engines.job import Job, Result
from planish.tools.engines.process import EngineProcess


@dataclass(frozen=True)
class Question:
    """A job with its inputs, and the graph that planish reads for them."""

    job: Job
    source: Source
    feeds: dict[str, Any]
    graph: Graph

    @staticmethod
    def of(job: Job, feeds: Feeds) -> Question:
        """Of `feeds` it keeps those that the job's outputs need."""
        source = read(job.model, None, job.outputs)
        names = [port.name for port in (*source.inputs, *source.overridable)]
        needed = {name: feeds[name] for name in names if name in feeds}
        return Question(job, source, needed, source.build(needed)[0])

    def tolerances(self, asked: Tolerance) -> dict[str, Tolerance]:
        names = [port.name for port in self.source.outputs]
        precision = precision_for(self.source, self.job.precision, activations=True)
        narrow = None if precision is None else precision.dtype
        if precision is not None and precision.is_tf32:
            narrow = DType.float16  # It has as many digits.
        each = tolerances_for(self.graph, asked, narrow, inner=self.job.outputs is not None)
        return dict(zip(names, each, strict=True))

    def put_to(self, reference: EngineProcess) -> Result:
        """A reference is always on the CPU."""
        return reference.run(replace(self.job, device="cpu"), self.feeds)


@dataclass(frozen=True)
class Trial:
    question: Question
    ours: Result
    theirs: Result
    comparisons: list[Comparison]

    @staticmethod
    def of(question: Question, reference: EngineProcess, tolerance: Tolerance) -> Trial:
        """planish goes first, so that bad inputs are not blamed on the reference."""
        ours = ENGINES["planish"].open(question.job)(question.feeds)
        theirs = question.put_to(reference)
        comparisons = compare(ours.outputs, theirs.outputs, question.tolerances(tolerance))
        return Trial(question, ours, theirs, comparisons)

    @property
    def wrong(self) -> list[str]:
        """The outputs that do not match."""
        return mismatched(self.comparisons)
