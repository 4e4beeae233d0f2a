"""Formats a benchmark's results, for a terminal and for a pull request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from planish.text import (
    counted,
    duration,
    figure,
    markdown,
    markdown_table,
    memory,
    printable,
    table,
)
from planish.tools.speed.records import Record, Report
from planish.tools.speed.regression import Change, Verdict, typical_ms

_MEASURED = ["p50", "p90", "p99", "items/s", "compile", "peak memory"]
_ALIGN = "<><>>>>>><"


def results(report: Report) -> str:
    notes = [printable(note) for note in _notes(report.records)]
    return "\n".join([table(_rows(report.records), _ALIGN), "", _setting(report), *notes])


def comparison(changes: Sequence[Change], new: Report, old: Report) -> str:
    """Return Markdown."""
    heading = ["model", "batch", "new", "old", "change", "accuracy", "verdict"]
    blocks = [markdown_table([heading, *map(_compared, changes)], "<>>>><<"), _verdict(changes)]
    if _setting(new) != _setting(old):
        blocks.append(f"The baseline was measured differently. {markdown(_setting(old))}")
    blocks += [markdown_table(_rows(new.records), _ALIGN), markdown(_setting(new))]
    return "\n\n".join([*blocks, *map(markdown, _notes(new.records))])


def _rows(records: Sequence[Record]) -> Iterator[list[object]]:
    yield ["model", "batch", "engine", *_MEASURED, "accuracy"]
    for r in records:
        figures = ["failed", *["-"] * (len(_MEASURED) - 1)]
        if r.latency_ms is not None:
            figures = [duration(r.latency_ms[rank] / 1e3) for rank in _MEASURED[:3]]
            figures += [figure(r.items_per_second or 0), duration(r.compile_seconds or 0)]
            figures.append(memory(r.peak_memory_bytes or 0))
        yield [r.model, r.batch, r.engine, *figures, r.accuracy or "-"]


def _setting(report: Report) -> str:
    first = report.records[0]
    references = {r.accuracy.reference: None for r in report.records if r.accuracy}
    checked = f"; accuracy is against {' or '.join(references)}" * bool(references)
    return f"On {report.machine}: {first.device}, {counted(first.threads, 'thread')}{checked}."


def _notes(records: Sequence[Record]) -> list[str]:
    return list({f"Note on {r.model}: {r.note}": None for r in records if r.note})


def _compared(change: Change) -> list[object]:
    new, old = change.new, change.old
    before, shift = "-", "-"
    if old is not None:
        before = duration(typical_ms(old) / 1e3)
        shift = f"{change.ratio - 1:+.1%} ± {change.noise:.1%}"
    now = duration(typical_ms(new) / 1e3)
    return [new.model, new.batch, now, before, shift, new.accuracy or "-", change.verdict]


def _verdict(changes: Sequence[Change]) -> str:
    if count := sum(change.is_regression for change in changes):
        return f"**Regression** in {count} of {counted(len(changes), 'case')}."
    unclear = sum(change.verdict is Verdict.unclear for change in changes)
    advice = f" In {counted(unclear, 'case')} the noise could hide one; more `--rounds` may tell."
    return "**No regression.**" + advice * bool(unclear)
