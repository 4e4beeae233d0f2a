"""Finds the first node at which two engines diverge, and the fewest nodes that show it.

Asking for every tensor at once would switch fusion off, and a fault in a fused kernel with it. So
the model is cut after some node, and only what crosses the cut is asked for: all before it is
compiled as in the whole model. Bisecting on the cut finds the last node that the fault needs. Then
ever more of the nodes before it are run alone, on the reference's values, to find the first.
"""

from __future__ import annotations

import bisect
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from planish import progress
from planish.data.values import save_npz
from planish.executable.signature import Port
from planish.frontends.onnx.model import Node, load
from planish.ir.expr import Value
from planish.ir.forms import form_of
from planish.tools.accuracy.comparison import Comparison
from planish.tools.accuracy.tolerances import Tolerance
from planish.tools.accuracy.trial import Question, Trial
from planish.tools.engines.process import EngineProcess
from planish.tools.onnx_parts import write_part

MODEL_FILE, INPUTS_FILE = "model.onnx", "inputs.npz"


@dataclass(frozen=True)
class Divergence:
    node: Node
    comparison: Comparison
    """Of an output of the node."""


@dataclass(frozen=True)
class GraphPart:
    """Some nodes that can stand alone."""

    nodes: Sequence[Node]
    suspects: Sequence[Node]
    """Those that do more than make constants."""
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    feeds: dict[str, Any]


class Search:
    def __init__(self, whole: Trial, reference: EngineProcess, tolerance: Tolerance) -> None:
        self._whole, self._reference, self._tolerance = whole, reference, tolerance
        self._job, self._feeds = whole.question.job, whole.question.feeds
        self._graph = load(self._job.model, whole.wrong).graph
        self._producers = {name: node for node in self._graph.nodes for name in node.outputs}
        self._varying = set(self._feeds)
        for node in self._graph.nodes:
            if not self._varying.isdisjoint(node.uses):
                self._varying.update(filter(None, node.outputs))

    def first_divergence(self) -> Divergence | None:
        """Returns None if what differs is no node's output."""
        nodes, trials = self._graph.nodes, {len(self._graph.nodes): self._whole}

        def is_wrong_after(count: int) -> bool:
            progress.report(f"comparing after node {count} of {len(nodes)}")
            later = {*self._whole.wrong, *(name for node in nodes[count:] for name in node.uses)}
            made = [name for node in nodes[:count] for name in node.outputs if name in later]
            trial = Trial.of(self._question(made), self._reference, self._tolerance)
            if trial.wrong:
                trials[count] = trial
            return bool(trial.wrong)

        cut = trials[_least(is_wrong_after, 0, len(nodes))]
        wrong = [each for each in cut.comparisons if each.faults and each.output in self._producers]
        if not wrong:
            return None
        first = min(wrong, key=lambda each: nodes.index(self._producers[each.output]))
        return Divergence(self._producers[first.output], first)

    def smallest_part(self, found: Divergence) -> GraphPart | None:
        """Returns None if even all the nodes up to the divergence are right when run alone."""
        tensor = found.comparison.output
        ancestors = self._ancestors([tensor], lambda _: True)
        steps = [node for node in ancestors if not self._varying.isdisjoint(node.outputs)]
        parts: dict[int, GraphPart] = {}

        def is_wrong_with(count: int) -> bool:
            progress.report(f"running {count} of the nodes alone")
            part = self._part(tensor, set(steps[-count:]))
            with tempfile.TemporaryDirectory() as folder:
                self.write(part, Path(folder))
                job = replace(self._job, model=str(Path(folder, MODEL_FILE)))
                trial = Trial.of(Question.of(job, part.feeds), self._reference, self._tolerance)
            if trial.wrong:
                parts[count] = part
            return bool(trial.wrong)

        too_few, count = 0, 1
        while not is_wrong_with(count):
            if count >= len(steps):
                return None
            too_few, count = count, min(2 * count, len(steps))
        return parts[_least(is_wrong_with, too_few, count)]

    def write(self, part: GraphPart, folder: Path) -> None:
        used = {name for node in part.nodes for name in node.uses} - part.feeds.keys()
        weights = {name: array for name, array in self._graph.weights.items() if name in used}
        model = folder / MODEL_FILE
        write_part(self._job.model, part.nodes, part.inputs, part.outputs, weights, model)
        save_npz(folder / INPUTS_FILE, part.feeds)

    def _question(self, outputs: Iterable[str]) -> Question:
        return Question.of(replace(self._job, outputs=tuple(outputs)), self._feeds)

    def _ancestors(self, names: Iterable[str], enter: Callable[[Node], bool]) -> list[Node]:
        needed, found = set(names), []
        for node in reversed(self._graph.nodes):
            if not needed.isdisjoint(node.outputs) and enter(node):
                needed.update(node.uses)
                found.append(node)
        return found[::-1]

    def _part(self, tensor: str, steps: set[Node]) -> GraphPart:
        """Constants stay constant and dynamic sizes dynamic, so that the kernels stay the same."""
        nodes = self._ancestors(
            [tensor], lambda node: node in steps or self._varying.isdisjoint(node.outputs)
        )
        made = {name for node in nodes for name in node.outputs}
        used = {name: None for node in nodes for name in node.uses if name not in made}
        names = [name for name in used if name in self._varying]
        inner = [name for name in names if name not in self._feeds]
        known = self._question(inner).put_to(self._reference).outputs if inner else {}
        values = self._question([*names, tensor]).graph.outputs
        *inputs, output = map(_port, [*names, tensor], values)
        feeds = {p.name: _rounded({**self._feeds, **known}[p.name], p) for p in inputs}
        suspects = [node for node in nodes if node in steps] or nodes[-1:]
        return GraphPart(nodes, suspects, inputs, [output], feeds)


def _least(is_wrong: Callable[[int], bool], right: int, wrong: int) -> int:
    return bisect.bisect_left(range(wrong), True, lo=right + 1, key=is_wrong)


def _port(name: str, value: Value) -> Port:
    form, shape = form_of(value), None
    if len(form.shapes) == 1:
        shape = tuple(n if n is None or isinstance(n, int) else str(n) for n in form.shapes[0])
    return Port(name, form.dtype.numpy, shape, form.containers)


def _rounded(value: Any, port: Port) -> Any:
    """The float64 reference's values are wider than the model's."""
    if isinstance(value, list):
        return [_rounded(item, port) for item in value]
    with np.errstate(all="ignore"):
        return value.astype(port.dtype) if isinstance(value, np.ndarray) else value
