"""Collects statistics of a model's activations. They are computed in the graph, so none is kept."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
from onnx import GraphProto, NodeProto

from planish.executable.signature import Feeds
from planish.ir.dtypes import Array
from planish.quantization.onnx.draft import Draft, Nodes, operator_of, subgraphs
from planish.quantization.onnx.running import compile_draft
from planish.runtime.device import Device

_DOMAIN = "planish.statistics"

_OCTAVES, _BINS_PER_OCTAVE = 40, 32
_MIDDLE = 2 * _OCTAVES * _BINS_PER_OCTAVE
_MAGNITUDES = 2 ** (np.arange(1, _MIDDLE + 1) / _BINS_PER_OCTAVE - _OCTAVES)
BINS = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])
"""What a histogram counts. Being logarithmic, they suit a tensor whose range is not yet known."""

# A function has its own opset, so these serve a model of any.
_FUNCTIONS = f"""
Extremes (tensor) => (extremes) {{
    x = Cast <to = 1> (tensor)
    low = ReduceMin <keepdims = 0> (x)
    high = ReduceMax <keepdims = 0> (x)
    signs = Constant <value_floats = [-1.0, 1.0]> ()
    is_high = Constant <value = bool[2] {{0, 1}}> ()
    both = Where(is_high, high, low)
    extremes = Mul(both, signs)
}}

Histogram (tensor) => (counts) {{
    flat = Constant <value_ints = [-1]> ()
    row = Reshape(tensor, flat)
    x = Cast <to = 1> (row)
    magnitude = Abs(x)
    logarithm = Log(magnitude)
    density = Constant <value_float = {_BINS_PER_OCTAVE / np.log(2)}> ()
    of_one = Constant <value_float = {_MIDDLE / 2 + 0.5}> ()
    scaled = Mul(logarithm, density)
    distance = Add(scaled, of_one)
    none = Constant <value_float = 0.0> ()
    middle = Constant <value_float = {_MIDDLE}.0> ()
    is_some = Greater(distance, none)
    capped = Min(distance, middle)
    whole = Floor(capped)
    sign = Sign(x)
    signed = Mul(whole, sign)
    offset = Where(is_some, signed, none)
    place = Add(offset, middle)
    bin = Cast <to = 6> (place)
    size = Constant <value_ints = [{len(BINS)}]> ()
    zeros = ConstantOfShape <value = int64[1] {{0}}> (size)
    count = Shape(x)
    ones = ConstantOfShape <value = int64[1] {{1}}> (count)
    integers = ScatterElements <reduction = "add"> (zeros, bin, ones)
    counts = Cast <to = 1> (integers)
}}

Moments (tensor) => (sums) {{
    x = Cast <to = 1> (tensor)
    rows = Flatten <axis = -1> (x)
    first = Constant <value_ints = [0]> ()
    totals = ReduceSum <keepdims = 0> (rows, first)
    squares = ReduceSumSquare <axes = [0], keepdims = 0> (rows)
    height = Shape <end = 1> (rows)
    count = Cast <to = 1> (height)
    sums = Concat <axis = 0> (totals, squares, count)
}}

Largest (rows) => (row) {{
    row = ReduceMax <axes = [0], keepdims = 0> (rows)
}}

Total (rows) => (row) {{
    axes = Constant <value_ints = [0]> ()
    row = ReduceSum <keepdims = 0> (rows, axes)
}}"""


@dataclass(frozen=True)
class Statistic:
    """A vector that says something of a tensor. It is all zeros if the tensor was never made."""

    function: str
    tensor: str
    size: int

    @property
    def is_sum(self) -> bool:
        return self.function != "Extremes"


def extremes(tensor: str) -> Statistic:
    """How far it goes below zero, and how far above."""
    return Statistic("Extremes", tensor, 2)


def histogram(tensor: str) -> Statistic:
    return Statistic("Histogram", tensor, len(BINS))


def moments(tensor: str, channels: int) -> Statistic:
    """The sum at each index of the last axis, then the sums of squares, then the count of rows."""
    return Statistic("Moments", tensor, 2 * channels + 1)


class Moments(NamedTuple):
    """The mean and the RMS of each channel of a tensor, over so many `rows`."""

    mean: Array
    rms: Array
    rows: int

    @staticmethod
    def of(sums: Array) -> Moments:
        mean, squares = sums[:-1].reshape(2, -1) / max(sums[-1], 1)
        return Moments(mean, np.sqrt(squares), int(sums[-1]))


class Observer:
    """Runs a model on one input at a time, and accumulates the statistics in `found`."""

    def __init__(self, draft: Draft, wanted: Collection[Statistic], device: Device) -> None:
        self.found = {statistic: np.zeros(statistic.size) for statistic in wanted}
        watcher = _Watcher(draft, self.found)
        probe = draft.edited(watcher.edit)
        header = f'<domain: "{_DOMAIN}", opset_import: ["": 17]>'
        texts = _FUNCTIONS.split("\n\n")
        probe.model.functions.extend(onnx.parser.parse_function(header + text) for text in texts)
        probe.model.opset_import.add(domain=_DOMAIN, version=1)
        outputs = probe.model.graph.output
        del outputs[: len(draft.model.graph.output)]
        self._meanings = watcher.meanings
        self._program = compile_draft(probe, device) if outputs else None

    def add(self, feeds: Feeds) -> None:
        for name, vector in self._program.run(feeds).items() if self._program else ():
            statistic = self._meanings[name]
            total = self.found[statistic]
            with np.errstate(invalid="ignore"):
                (np.add if statistic.is_sum else np.maximum)(total, vector, out=total)

    @property
    def finite(self) -> dict[Statistic, Array]:
        return {key: vector for key, vector in self.found.items() if np.isfinite(vector).all()}


class _Watcher:
    """Adds each statistic to the outputs of the graph that has its tensor, and of those around."""

    def __init__(self, draft: Draft, wanted: Collection[Statistic]) -> None:
        self._draft = draft
        self._wanted: dict[str, list[Statistic]] = {}
        for statistic in wanted:
            self._wanted.setdefault(statistic.tensor, []).append(statistic)
        self.meanings: dict[str, Statistic] = {}

    def edit(self, graph: GraphProto) -> Iterator[NodeProto]:
        nodes = Nodes(self._draft, "statistic")

        def watch(tensors: Sequence[str]) -> None:
            for statistic in (each for x in tensors for each in self._wanted.get(x, ())):
                self._give(
                    graph,
                    nodes.add(statistic.function, statistic.tensor, domain=_DOMAIN),
                    statistic,
                )

        watch([info.name for info in graph.input])
        for node in graph.node:
            nodes.append(node)
            watch(node.output[:])
            if subgraphs(node):
                self._pass_out(graph, node, nodes)
        return iter(nodes)

    def _give(self, graph: GraphProto, name: str, statistic: Statistic) -> None:
        graph.output.add(name=name)
        self.meanings[name] = statistic

    def _pass_out(self, graph: GraphProto, node: NodeProto, nodes: Nodes) -> None:
        bodies = subgraphs(node)
        given = {
            self.meanings[x.name]: (body, x.name)
            for body in bodies
            for x in body.output
            if x.name in self.meanings
        }
        for body in bodies:
            del body.output[len(body.output) - sum(body is home for home, _ in given.values()) :]
        operator = operator_of(node)
        if not given or operator not in ("If", "Loop", "Scan"):
            return
        for statistic, (home, name) in given.items():
            for body in bodies:
                absent = Nodes(self._draft, "statistic")
                zeros = np.zeros(statistic.size, np.float32)
                body.output.add(name=name if body is home else absent.add("Identity", zeros))
                body.node.extend(absent)
            for attribute in node.attribute:
                if attribute.name in ("scan_output_axes", "scan_output_directions"):
                    attribute.ints.append(0)
            node.output.append(result := self._draft.fresh(name))
            if operator != "If":
                result = nodes.add(
                    "Total" if statistic.is_sum else "Largest", result, domain=_DOMAIN
                )
            self._give(graph, result, statistic)
