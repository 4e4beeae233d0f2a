"""IOBinding: inputs and outputs that are given ahead of a run."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from planish.integrations.onnxruntime import values
from planish.integrations.onnxruntime.missing import Partial
from planish.integrations.onnxruntime.values import OrtValue, tensor_at


class IOBinding(Partial):
    """Stands in for `onnxruntime.IOBinding`. Memory at a bound address must outlive the run."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        """The memory that each is copied to, or None."""
        self._results: list[Any] = []
        self._owners: dict[tuple[str, str], object] = {}
        """Keeps alive the OrtValues whose memory is bound."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """`element_type` is one of NumPy's types, or ONNX's number for one."""
        self._inputs[name] = tensor_at(buffer_ptr, device_type, device_id, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With an address, each run copies the output there."""
        if buffer_ptr is None:
            self._outputs[name] = None
        else:
            self._outputs[name] = tensor_at(buffer_ptr, device_type, device_id, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        is_on_gpu = getattr(ortvalue, "device_name", str)() == "cuda"
        self._inputs[name] = values.memory_of(ortvalue) if is_on_gpu else ortvalue
        self._owners["input", name] = ortvalue

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name], self._owners["output", name] = values.memory_of(ortvalue), ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return [*map(OrtValue, self._results)]

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Return the bound outputs of the last run, in the order in which they were bound."""
        return [copy.deepcopy(values.on_host(x)) for x in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Wait for whatever is writing to the GPUs that inputs are on."""
        _wait_for(self._inputs)

    def synchronize_outputs(self) -> None:
        """Do nothing: a run returns when its outputs are in place."""

    def _deliver(self, results: Sequence[Any]) -> None:
        for (name, place), result in zip(self._outputs.items(), results, strict=True):
            if place is not None:
                values.copy(f"output {name!r}", result, place)
        self._results = list(results)
        _wait_for(self._inputs | self._outputs)


def _wait_for(tensors: Mapping[str, Any]) -> None:
    for device in {x.device for x in tensors.values() if getattr(x, "is_cuda", False)}:
        import torch

        torch.cuda.synchronize(device)
