"""Evaluates a model in double precision, as a reference that needs no other engine.

It sees each value before it is rounded, so it also knows where the model's own types overflow.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from planish.data.feeds.graphs import inputs_for
from planish.data.values import tensors_in, widened
from planish.executable.signature import Feeds
from planish.frontends import read
from planish.ir.dtypes import Array
from planish.ir.evaluator import Evaluator
from planish.ir.expr import Value
from planish.ir.graph import Compute, Graph, Node, Segment
from planish.tools.engines.job import Job, Result, Session
from planish.tools.engines.widening import widen

_MASK_TYPES = (np.float16, ml_dtypes.bfloat16, np.float32)
_MASK_FILLS = (-np.inf, *(float(ml_dtypes.finfo(each).min) for each in _MASK_TYPES))


def open_float64(job: Job) -> Session:
    source = read(job.model, None, job.outputs)

    def run(feeds: Feeds) -> Result:
        graph, originals = widen(source.build(feeds)[0])
        watcher = _Watcher(graph, originals)
        for name, array in tensors_in(feeds):
            watcher.note_not_finite(array, f"input {name!r}")
        outputs = watcher.run(graph, inputs_for(graph, feeds))
        names = [port.name for port in source.outputs]
        return Result(dict(zip(names, outputs, strict=True)), tuple(watcher.hazards.values()))

    return run


class _Watcher(Evaluator):
    def __init__(self, graph: Graph, originals: Mapping[Value, Value]) -> None:
        super().__init__(dict(graph.constants), {})
        self.hazards: dict[str, str] = {}
        """The first of each kind."""
        self._originals = originals
        self._last_user: dict[Value, Node | None] = {v: n for n in graph.nodes for v in n.inputs}
        self._last_user |= dict.fromkeys(graph.outputs)

    def execute(self, node: Node) -> None:
        super().execute(node)
        for value in node.inputs:
            if self._last_user.get(value) is node:
                del self.tensors[value]

    def compute(self, node: Compute | Segment) -> None:
        super().compute(node)
        if not isinstance(node, Compute) or not node.output.dtype.is_float:
            return
        array = widened(self.tensors[node.output])
        declared = self._originals.get(node.output, node.output).dtype
        largest = float(ml_dtypes.finfo(declared.numpy).max)
        if not array.size or np.abs(array).max() <= largest:
            return
        place = f"node {(*node.origins, '')[0]!r}"
        operands = [widened(self.tensors[value]) for value in node.inputs]
        if np.isnan(array).any():
            self._note("NaN", place, np.isnan(array), array)
        if any(map(_holds_mask, operands)):
            array = np.maximum(array, 0)  # What is masked out may as well be -inf.
        if operands and all(x.dtype.kind != "f" or np.isfinite(x).all() for x in operands):
            self._note("infinity", place, np.isinf(array), array)
        too_large = np.isfinite(array) & (np.abs(array) > largest)
        self._note(f"{declared} overflow", place, too_large, array)

    def note_not_finite(self, array: Array, place: str) -> None:
        if (array := widened(array)).dtype.kind == "f":
            self._note("NaN", place, np.isnan(array), array)
            self._note("infinity", place, np.isposinf(array), array)

    def _note(self, kind: str, place: str, where: Array, array: Array) -> None:
        if kind not in self.hazards and where.any():
            at = np.argwhere(where)[0].tolist()
            self.hazards[kind] = (
                f"The first {kind} is in {place}: {np.count_nonzero(where)} of {where.size} "
                f"values, such as {array[*at]:.6g} at {at}."
            )


def _holds_mask(x: Any) -> bool:
    return bool(x.dtype.kind == "f" and x.size and float(x.min()) in _MASK_FILLS)
