"""Runs `planish verify`: compares with a reference, and looks for the cause of a mismatch."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from planish.data.feeds.graphs import all_nodes, is_random
from planish.errors import InputError, PlanishError
from planish.executable.signature import Feeds
from planish.frontends.formats import framework_of
from planish.text import counted
from planish.tools.accuracy import report
from planish.tools.accuracy.tolerances import Tolerance
from planish.tools.accuracy.trial import Question, Trial
from planish.tools.engines.job import EngineError, Job
from planish.tools.engines.process import EngineProcess


@dataclass
class Verification:
    job: Job
    reference: EngineProcess
    tolerance: Tolerance
    repro: Path | None
    """The folder for a small model that shows a mismatch."""
    matches: bool = False
    """Set by `run`."""

    def __post_init__(self) -> None:
        """Models and inputs are often named as a reproducer's files are."""
        folder = self.repro
        if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"--repro needs a new or empty folder, and {str(folder)!r} is neither")

    def run(self, feeds: Feeds) -> Iterator[str]:
        """Yield each line of the report as soon as it is known."""
        try:
            trial = Trial.of(Question.of(self.job, feeds), self.reference, self.tolerance)
        except EngineError as error:
            is_peer = self.reference.name != "float64"
            advice = "\n`--against float64` needs no other engine" * is_peer
            raise EngineError(f"{error}{advice}") from None
        if self.reference.optimiser_failure:
            yield f"note: {self.reference.optimiser_failure}"
        yield from ("", *report.comparison_table(trial.comparisons).splitlines(), "")
        yield from report.faults_of(trial.comparisons)
        yield from self._consult_float64(trial)
        self.matches, outputs = not trial.wrong, counted(len(trial.ours.outputs), "output")
        if self.matches:
            yield f"match: {outputs} within tolerance"
            return
        if any(map(is_random, all_nodes(trial.question.graph))):
            yield "The model draws random numbers, and each engine draws its own."
        try:
            yield from self._locate(trial)
        except PlanishError as error:
            yield f"The search could not go on: {error}"
        yield f"mismatch: {len(trial.wrong)} of {outputs}"

    def _consult_float64(self, trial: Trial) -> Iterator[str]:
        if self.reference.name == "float64":
            yield from trial.theirs.hazards
        elif trial.wrong or not all(each.is_finite for each in trial.comparisons):
            try:
                with EngineProcess("float64") as judge:
                    truth = trial.question.put_to(judge)
            except EngineError as error:
                yield f"note: {error}"
            else:
                yield from report.nearer_the_truth(trial, truth, self.reference.name)
                yield from truth.hazards

    def _locate(self, trial: Trial) -> Iterator[str]:
        # It imports all of onnx, which a match has no need to wait for.
        from planish.tools.accuracy.divergence import INPUTS_FILE, MODEL_FILE, Search

        if (kind := framework_of(self.job.model)) == "saved":
            yield "To find the first node that diverges, verify the model that this was saved from."
            return
        if kind:
            yield "The first node that diverges is looked for only in ONNX models."
            return
        search = Search(trial, self.reference, self.tolerance)
        if (found := search.first_divergence()) is None:
            return
        yield f"The first node that diverges is {report.named([found.node])}."
        yield from (f"  {fault}" for fault in report.faults_of([found.comparison]))
        if (part := search.smallest_part(found)) is None:
            yield "It diverges only in the whole model, so there is no smaller one that shows it."
            return
        if len(part.suspects) == 1:
            yield "It also diverges alone, on the reference's inputs."
        else:
            yield (
                "Alone it is right, so the fault is in fusing these nodes, or an error grows "
                f"through them: {report.named(part.suspects)}."
            )
        if self.repro is None:
            yield "Add --repro FOLDER to write a small model that shows this."
            return
        self.repro.mkdir(parents=True, exist_ok=True)
        search.write(part, self.repro)
        command = self._command(self.repro / MODEL_FILE, self.repro / INPUTS_FILE)
        yield f"To see it in {counted(len(part.nodes), 'node')}: {command}"

    def _command(self, model: Path, inputs: Path) -> str:
        words = ["planish", "verify", model, "--inputs", inputs, "--against", self.reference.name]
        settings = vars(self.job) | vars(self.tolerance)
        for flag in ("device", "threads", "precision", "rtol", "atol"):
            if settings[flag] not in (None, "cpu"):
                words += [f"--{flag}", settings[flag]]
        return shlex.join(map(str, words))
