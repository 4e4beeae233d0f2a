"""The base class of the ONNX, TensorFlow and MXNet sources."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from planish.errors import ModelError
from planish.executable.guards import Guards, NeedsExampleError
from planish.executable.signature import Port, variable_ports
from planish.frontends.files import Files
from planish.ir.graph import Graph
from planish.ops.builder import Builder, Tensor
from planish.ops.inputs import declare_inputs, describe_outputs


class FileSource(ABC):
    """A source whose weights may still lie in `_files`."""

    inputs: tuple[Port, ...]
    overridable: tuple[Port, ...]
    outputs: tuple[Port, ...]
    _files: Files

    @property
    def paths(self) -> list[Path]:
        """The model's own file, and those of its weights."""
        return self._files.paths

    def check_unchanged(self) -> None:
        self._files.check_unchanged()

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        self._files.check_unchanged()
        builder = Builder(example)
        ports = [*self.inputs, *(port for port in self.overridable if port.name in (example or ()))]
        ports += variable_ports(self, example)
        fed = declare_inputs(builder, ports, example)
        try:
            results = self._results(builder, fed)
        except ModelError:
            if example is None and builder.has_guessed_branch:
                raise NeedsExampleError from None  # Real inputs may take the other branch.
            raise
        graph = builder.finish(results)
        if example is None:
            self.outputs = describe_outputs(self.outputs, graph, ports)
        return graph, builder.guards

    @abstractmethod
    def _results(self, builder: Builder, fed: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Build the model's nodes on these inputs, which are by the names of their ports."""
