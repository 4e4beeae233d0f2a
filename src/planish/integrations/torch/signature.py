"""How a program's inputs and results stand for PyTorch's values, and a call that checks them all.

State is the inputs that the model changes, such as a static KV cache. They are the program's last
inputs, and their new values are its last results.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from planish.frontends.torch.region import Input, TensorInput
from planish.frontends.torch.tensors import as_array
from planish.integrations.torch.results import restorer
from planish.integrations.torch.samples import Samples
from planish.integrations.torch.stamps import Tensors
from planish.jit.program import Program
from planish.runtime.device import Device


class BoundProgram(NamedTuple):
    """A program for one set of weights."""

    program: Program
    fed: Sequence[int] = ()
    """The numbers of the weights that it must still be given."""
    samples: Sequence[Samples] = ()
    """It is out of date if these have changed."""
    lasts: bool = True
    """Whether later calls with the same weights may go straight to it."""


class Signature:
    def __init__(
        self,
        device: Device,
        place: Any,
        inputs: Sequence[Sequence[Input]],
        results: Sequence[Any],
    ) -> None:
        """`inputs` are the fed ones, the weights and the state. `results` are as traced."""
        self.device, self.place, self.is_gpu = device, place, device.name != "cpu"
        self.inputs = [each for group in inputs for each in group]
        first, last = len(inputs[0]), len(self.inputs) - len(inputs[2])
        self.weights, self.state = range(first, last), range(last, len(self.inputs))
        self.results, self.restorers = results, [*map(restorer, results)]
        self.count = len(results) - len(self.state)
        """How many of the results are not the state's."""

    def fed_to(self, bound: BoundProgram) -> list[int]:
        """Return the numbers of the inputs that a call gives it, but for the state."""
        return [*range(self.weights.start), *(self.weights[at] for at in bound.fed)]

    def tensor_inputs(self, numbers: Sequence[int]) -> list[TensorInput]:
        return [x for x in map(self.inputs.__getitem__, numbers) if isinstance(x, TensorInput)]

    def adopt(self, fed: Any) -> Any:
        """Return it as the device's runners take it, in the same memory if it can."""
        if isinstance(fed, np.ndarray):
            return fed
        return self.device.adopt(fed)[0] if self.is_gpu else as_array(fed, writable=True)

    def feeds(self, arguments: Tensors, numbers: Sequence[int]) -> dict[str, Any]:
        pairs = ((self.inputs[at], arguments[at]) for at in numbers)
        return {each.port.name: self.adopt(each.feed(x)) for each, x in pairs}

    def call(self, bound: BoundProgram, arguments: Tensors) -> tuple[list[Any], Set[int]]:
        """Update the state. Return the other results, and which state was updated where it lies."""
        donated, state = self.feeds(arguments, self.state), arguments[self.state.start :]
        feeds, count = self.feeds(arguments, self.fed_to(bound)) | donated, self.count
        stored = bound.program._run(feeds, donated or ())
        results = [restore(x) for restore, x in zip(self.restorers, stored, strict=True)]
        owners, in_place = {x.data_ptr(): at for at, x in enumerate(state) if x.numel()}, set()
        for at, result in enumerate(results if state else (), -count):
            if (owner := owners.get(result.data_ptr())) == at:
                in_place.add(at)
            elif owner is not None:
                results[count + at] = result.clone()
        for at, (old, new) in enumerate(zip(state, results[count:], strict=True)):
            old.copy_(old if at in in_place else new)  # Even so it counts as a change.
        return results[:count], in_place
