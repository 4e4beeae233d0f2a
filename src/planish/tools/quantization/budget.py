"""Finds the few layers to leave alone so that the error stays within a budget.

One probe holds both forms of every layer, and a fed flag picks between them. So any choice of
layers can be tried with nothing more to compile.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from planish import progress
from planish.backends.device import Device
from planish.errors import PlanishError
from planish.tools.engines.job import Feeds
from planish.tools.quantization.draft import Draft, Nodes
from planish.tools.quantization.layers import Layer
from planish.tools.quantization.measuring import Distance
from planish.tools.quantization.running import compile_draft
from planish.tools.quantization.splicing import Replacements, spliced

_SAMPLES_FOR_RANKING = 3
"""Ranking takes a run for each layer, and needs only their order to be about right."""


class BudgetError(PlanishError):
    """No layer can be quantised within the error budget."""


class Probe:
    def __init__(self, draft: Draft, replacements: Replacements, device: Device) -> None:
        self._layers = list(replacements)
        self._flags = draft.fresh("is_quantised")
        switches = {
            layer: self._switch(draft, place, layer, nodes)
            for place, (layer, nodes) in enumerate(replacements.items())
        }
        probe = spliced(draft, switches)
        flags = helper.make_tensor_value_info(self._flags, TensorProto.BOOL, [len(switches)])
        probe.model.graph.input.append(flags)
        self._program = compile_draft(probe, device)

    def _switch(self, draft: Draft, place: int, layer: Layer, new: Sequence[NodeProto]) -> Nodes:
        old = Nodes(draft, layer.output)
        result = old.repeat(layer.node)
        if layer.clamp:
            old.repeat(layer.clamp, result)

        def branch(nodes: Sequence[NodeProto]) -> GraphProto:
            output = ValueInfoProto(name=draft.fresh(layer.output))
            graph = helper.make_graph(nodes, output.name, [], [output])
            graph.node[-1].output[0] = output.name
            return graph

        nodes = Nodes(draft, layer.output)
        flag = nodes.add("Gather", self._flags, np.array(place))
        nodes.add("If", flag, then_branch=branch(new), else_branch=branch(old))
        return nodes.ending_in(layer.output)

    def errors(self, choices: Sequence[Collection[Layer]], samples: Sequence[Feeds]) -> list[float]:
        """Return the model's error with each choice of quantised layers."""
        distances = [Distance() for _ in choices]
        for feeds in samples:
            reference = self._run((), feeds)
            for choice, distance in zip(choices, distances, strict=True):
                distance.add(self._run(choice, feeds), reference)
        return [distance.error for distance in distances]

    def _run(self, choice: Collection[Layer], feeds: Feeds) -> dict[str, Any]:
        flags = np.array([layer in choice for layer in self._layers])
        return self._program.run({**feeds, self._flags: flags})


def rank(
    draft: Draft,
    replacements: Replacements,
    samples: Sequence[Feeds],
    budget: float,
    device: Device,
) -> tuple[dict[Layer, float], int]:
    """Return the error that each layer causes alone, worst first, and how many must stay wide."""
    probe = Probe(draft, replacements, device)
    progress.report(f"measuring the sensitivity of {len(replacements)} layers")
    few = samples[:: -(-len(samples) // _SAMPLES_FOR_RANKING)]
    errors = probe.errors([{layer} for layer in replacements], few)
    ranked = dict(sorted(zip(replacements, errors, strict=True), key=lambda item: -item[1]))
    order = list(ranked)

    def suffices(count: int) -> bool:
        progress.report(f"trying with {count} of {len(order)} layers left alone")
        return probe.errors([set(order[count:])], samples)[0] <= budget

    return ranked, bisect.bisect_left(range(len(order)), True, lo=1, key=suffices)
