"""What planish keeps of a `torch.export.ExportedProgram`, or of a .pt2 file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import OutputKind

from planish.errors import InputError, ModelError
from planish.frontends.torch.corrections import corrected_decompositions
from planish.frontends.torch.decompositions import decompositions
from planish.frontends.torch.export_guards import add_guards
from planish.frontends.torch.tensors import as_array, as_reals, declared_shape, declared_size
from planish.ir.dtypes import Array

_KNOWN_OUTPUTS = OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION, OutputKind.BUFFER_MUTATION


@dataclass(frozen=True)
class Exported:
    graph: Any
    """FX's, of functional ATen operators."""
    weights: Mapping[str, Array]
    """By the names of their placeholders."""
    inputs: Mapping[str, Sequence[int | str]]
    """The sizes of each: a tensor's shape, or the one that an integer is."""
    outputs: Mapping[str, str]
    """The name of the node that makes each."""
    ranges: Mapping[str, Sequence[int | None]]
    """The least and the greatest value of each dynamic size, where it has one."""
    updates: Mapping[str, str]
    """For each weight that a call changes, the name of the node that makes its new value."""

    @staticmethod
    def of(model: Any, outputs: Sequence[str] | None) -> Exported:
        """Weights are copied."""
        program = _functional(model)
        add_guards(model, program)
        held, given = held_values(program), program.graph.find_nodes(op="placeholder")
        fed = [node for node in given if node.name not in held and _is_variable(node)]
        results, places = _results(program), output_places(model, outputs)
        return Exported(
            graph=program.graph,
            weights={n.name: _copy(held[n.name]) for n in given if n.name in held and n.users},
            inputs={node.name: _sizes(node.meta["val"]) for node in fed},
            outputs={name: results[at].name for name, at in places.items()},
            ranges={
                str(size): (_bound(limits.lower), _bound(limits.upper))
                for size, limits in program.range_constraints.items()
            },
            updates=_updates(program),
        )

    @property
    def calls(self) -> list[Any]:
        return [node for node in self.graph.nodes if node.op == "call_function"]


def _sizes(traced: Any) -> list[int | str]:
    if isinstance(traced, torch.Tensor):
        return declared_shape(traced)
    return [declared_size(traced)] if isinstance(traced, torch.SymInt) else []


def _bound(limit: Any) -> int | None:
    return int(limit) if -np.iinfo(np.int64).max < limit < np.iinfo(np.int64).max else None


def load(path: str | Path) -> Any:
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise ModelError(f"cannot read {path} as an exported program: {error}") from None


def _functional(program: Any) -> Any:
    if not isinstance(program, torch.export.ExportedProgram):
        raise InputError(
            f"cannot compile a {type(program).__name__}: give planish.compile the result of"
            " torch.export.export, or use torch.compile(module, backend='planish')"
        )
    try:
        program = program.run_decompositions(corrected_decompositions(decompositions()))
    except Exception as error:
        raise ModelError(f"PyTorch cannot make the program functional: {error}") from error
    for spec in program.graph_signature.output_specs:
        if spec.kind not in _KNOWN_OUTPUTS:
            raise ModelError(
                f"the model has a result of the kind {spec.kind.name}, for {spec.target!r}:"
                " export it in eval mode, or use torch.compile(module, backend='planish')"
            )
    for node in program.graph.nodes:  # A saved program must load without transformers.
        if str(node.target) == "transformers.grouped_mm_fallback.default":
            node.target = torch.ops.aten._grouped_mm.default
    return program


def _updates(program: Any) -> dict[str, str]:
    """A buffer that the model overwrites without reading it is left out."""
    signature = program.graph_signature
    read = [node for node in program.graph.find_nodes(op="placeholder") if node.users]
    buffers = {signature.inputs_to_buffers.get(node.name): node for node in read}
    updates = {}
    for result, spec in zip(
        program.graph.output_node().args[0], signature.output_specs, strict=True
    ):
        if spec.kind is OutputKind.BUFFER_MUTATION and spec.target in buffers:
            if result.meta["val"].is_complex():
                raise ModelError(f"the model changes {spec.target!r}, which is complex")
            updates[buffers[spec.target].name] = result.name
    return updates


def _copy(weight: Any) -> Array:
    if weight.is_meta:
        raise ModelError("the model's weights are on the meta device, so they have no values")
    return as_array(as_reals(weight.detach().clone()))


def held_values(program: Any) -> dict[str, Any]:
    """Return the parameters, buffers and constants, by the names of their placeholders."""
    held = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    return {spec.arg.name: held[spec.target] for spec in specs if spec.target is not None}


def _results(program: Any) -> list[Any]:
    """Return those of the graph's results that are the model's own."""
    pairs = zip(
        program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True
    )
    return [result for result, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]


def output_places(program: Any, wanted: Sequence[str] | None) -> dict[str, int]:
    """Return by name where each output is among the model's results. Constants are left out."""
    places: dict[str, int] = {}
    for place, node in enumerate(_results(program)):
        if isinstance(node, torch.fx.Node) and _is_variable(node):
            places[f"{node.name}_{place}" if node.name in places else node.name] = place
    if not places:
        raise ModelError("the model has no outputs")
    if wanted is not None and not places.keys() >= set(wanted):
        raise InputError(f"outputs must be some of {list(places)}, not {wanted!r}")
    return {name: places[name] for name in wanted or places}


def _is_variable(node: Any) -> bool:
    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    return isinstance(node.meta.get("val"), kinds)
