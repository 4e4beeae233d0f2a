"""Times engines on one model. They take turns, so that a busy machine slows all alike."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from planish import progress
from planish.system.timing import SETTLING_SECONDS
from planish.tools.accuracy.comparison import compare, mismatched
from planish.tools.accuracy.tolerances import Tolerance
from planish.tools.accuracy.trial import Question
from planish.tools.engines.catalogue import usual_reference
from planish.tools.engines.job import EngineError, Result
from planish.tools.engines.process import EngineProcess
from planish.tools.speed.records import Accuracy, Record, percentiles


@dataclass
class _Runner:
    process: EngineProcess
    result: Result
    rounds: list[list[float]] = field(default_factory=list)


def measure(
    question: Question, blank: Record, engines: Sequence[str], rounds: int, seconds: float
) -> list[Record]:
    """Return `blank` filled in for each engine. Each is timed for about `seconds` in all."""
    records = {name: replace(blank, engine=name) for name in engines}
    runners: dict[str, _Runner] = {}

    @contextlib.contextmanager
    def dropping_on_failure(name: str) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            runners.pop(name, None)
            records[name] = replace(records[name], note=str(error))

    with contextlib.ExitStack() as stack:
        empty = stack.enter_context(tempfile.TemporaryDirectory())
        caches = dict.fromkeys(["PLANISH_CACHE", "TRITON_CACHE_DIR"], empty)
        for name in engines:
            progress.report(f"starting {name}")
            with dropping_on_failure(name):
                process = stack.enter_context(EngineProcess(name, caches))
                runners[name] = _Runner(process, process.run(question.job, question.feeds))
        for number in range(rounds):
            progress.report(f"round {number + 1} of {rounds}")
            for name, runner in list(runners.items()):
                time.sleep(min(SETTLING_SECONDS, seconds))
                with dropping_on_failure(name):
                    runner.rounds.append(runner.process.time(seconds / rounds))
        for name, runner in list(runners.items()):
            with dropping_on_failure(name):
                records[name] = _measured(records[name], runner)
    progress.report("checking the results")
    for name, accuracy in _accuracies(question, runners):
        records[name] = replace(records[name], accuracy=accuracy)
    return list(records.values())


def _measured(record: Record, runner: _Runner) -> Record:
    latencies = [latency for turn in runner.rounds for latency in turn]
    return replace(
        record,
        version=runner.process.version,
        latency_ms=percentiles(latencies),
        items_per_second=record.batch / statistics.fmean(latencies),
        compile_seconds=runner.process.startup_seconds,
        peak_memory_bytes=runner.process.peak_bytes(),
        round_medians_ms=[statistics.median(turn) * 1e3 for turn in runner.rounds],
        note=runner.process.optimiser_failure,
    )


def _accuracies(question: Question, runners: dict[str, _Runner]) -> Iterator[tuple[str, Accuracy]]:
    """The reference runs unoptimised. If no reference can run, nothing is known."""
    plain = replace(question, job=replace(question.job, optimise=False))
    for reference in dict.fromkeys([usual_reference(plain.job.model), "float64"]):
        with contextlib.suppress(EngineError), EngineProcess(reference) as process:
            expected = plain.put_to(process).outputs
            for name, runner in runners.items():
                found = compare(runner.result.outputs, expected, question.tolerances(Tolerance()))
                error = max((each.errors.scaled for each in found if each.errors), default=None)
                yield name, Accuracy(reference, not mismatched(found), error)
            return
