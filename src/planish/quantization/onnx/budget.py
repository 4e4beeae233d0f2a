"""Checks a quantised model, and finds the fewest layers to leave alone for an error budget.

One probe holds both forms of every layer, and a fed flag picks between them. So any choice of
layers can be tried with nothing more to compile.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from planish import progress
from planish.errors import PlanishError
from planish.executable.signature import Feeds
from planish.jit.program import Program
from planish.quantization.onnx.draft import Draft, Nodes
from planish.quantization.onnx.layers import Layer
from planish.quantization.onnx.measuring import Distance, ErrorLimits, distance
from planish.quantization.onnx.running import compile_draft
from planish.quantization.onnx.splicing import Replacements, spliced
from planish.runtime.device import Device

_SAMPLES_FOR_RANKING = 3
"""Ranking takes a run for each layer, and needs only their order to be about right."""


class AccuracyError(PlanishError):
    """The quantised model is too far from the original."""


def _vocabularies(layers: Collection[Layer]) -> set[int]:
    """An output with an element for each row of the largest embedding is taken for logits."""
    rows, width = max((x.weight.shape for x in layers if x.operator == "Gather"), default=(0, 0))
    return {rows} if rows > width else set()


class _Probe:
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
        distances = [Distance(_vocabularies(self._layers)) for _ in choices]
        for feeds in samples:
            reference = self._run((), feeds)
            for choice, each in zip(choices, distances, strict=True):
                each.add(self._run(choice, feeds), reference)
        return [each.error for each in distances]

    def _run(self, choice: Collection[Layer], feeds: Feeds) -> dict[str, Any]:
        flags = np.array([layer in choice for layer in self._layers])
        return self._program.run({**feeds, self._flags: flags})


class DraftTrial(NamedTuple):
    draft: Draft
    program: Program
    distance: Distance
    kept: dict[Layer, float]
    """The layers left alone, with their sensitivities."""


@dataclass(frozen=True)
class Judge:
    draft: Draft
    replacements: Replacements
    original: Program
    samples: Sequence[Feeds]
    device: Device

    def check(self, trial: DraftTrial, to: str, limits: ErrorLimits | None) -> None:
        """Refuse a model that is much worse than the original."""
        advice = "with data and an error budget (--max-error), the layers at fault are left alone"
        if trial.distance.spoiled:
            raise AccuracyError(
                f"in {to}, the output {min(trial.distance.spoiled)!r} gets NaN or infinity that "
                f"the original has not; {advice}"
            )
        if limits is None or not any(trial.distance.excesses(limits, Distance())):
            return
        chance = self._distance(self.original)  # A model may be random.
        if reason := next(trial.distance.excesses(limits, chance), None):
            raise AccuracyError(
                f"in {to} the model is much worse than the original, and was not written: "
                f"{reason}; {advice}, and a budget of inf accepts any error"
            )

    def within(self, budget: float | None) -> DraftTrial:
        """Quantise as many layers as the budget allows."""
        trial = self._keeping({})
        if budget is None or trial.distance.error <= budget:
            return trial
        del trial  # Its packed weights are as large as the model.
        ranked, count = self._ranked(budget)
        # The probe fuses less, so it rounds a little differently, and may be a few layers short.
        while any(layer.has_weight for layer, _ in ranked[count:]):
            trial = self._keeping(dict(ranked[:count]))
            if trial.distance.error <= budget:
                return trial
            count += 1 + count // 8
        raise AccuracyError(f"no layer can be quantised within an error of {budget:g}")

    def _keeping(self, kept: dict[Layer, float]) -> DraftTrial:
        progress.report("trying the new model")
        chosen = {layer: nodes for layer, nodes in self.replacements.items() if layer not in kept}
        draft = spliced(self.draft, chosen)
        program = compile_draft(draft, self.device)
        return DraftTrial(draft, program, self._distance(program), kept)

    def _distance(self, program: Program) -> Distance:
        return distance(program, self.original, self.samples, _vocabularies(self.replacements))

    def _ranked(self, budget: float) -> tuple[list[tuple[Layer, float]], int]:
        """Return the error that each layer causes alone, worst first, and how many must stay."""
        layers, probe = list(self.replacements), _Probe(self.draft, self.replacements, self.device)
        progress.report(f"measuring the sensitivity of {len(layers)} layers")
        few = self.samples[:: -(-len(self.samples) // _SAMPLES_FOR_RANKING)]
        errors = probe.errors([{layer} for layer in layers], few)
        ranked = sorted(zip(layers, errors, strict=True), key=lambda item: -item[1])

        def suffices(count: int) -> bool:
            progress.report(f"trying with {count} of {len(layers)} layers left alone")
            return probe.errors([{layer for layer, _ in ranked[count:]}], self.samples)[0] <= budget

        return ranked, bisect.bisect_left(range(len(layers)), True, lo=1, key=suffices)
