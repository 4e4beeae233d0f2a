"""Compiles a run of a graph's nodes to one program, and calls it with PyTorch's tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from planish.errors import ExecutionError, InputError
from planish.frontends.torch.region import RegionSource, TensorInput, input_for
from planish.frontends.torch.tensors import as_array
from planish.integrations.torch.frozen import Frozen
from planish.integrations.torch.live import Live
from planish.integrations.torch.options import Options, describe
from planish.integrations.torch.results import restorer
from planish.integrations.torch.sharing import SharingDevice, lent
from planish.jit.compiler import compile_source
from planish.jit.devices import open_device
from planish.runtime.device import Device
from planish.system.cores import usable_cores


def open_like(device: Any) -> Device:
    return open_device(str(device), min(torch.get_num_threads(), usable_cores()))


class Part:
    def __init__(
        self,
        nodes: Sequence[Any],
        results: Sequence[Any],
        repeated: Collection[Any],
        device: Any,
        weights: Mapping[Any, Any],
        options: Options,
    ) -> None:
        self.nodes, self.results, self.repeated = nodes, results, repeated
        self._options = options
        inside = set(nodes)
        outer = {n: None for node in nodes for n in node.all_input_nodes if n not in inside}
        if not options.freeze and not any(_is_on(device, n) for n in outer if n not in weights):
            weights = {}  # A program that is fed nothing on its GPU answers on the host.
        self._fed = {node: input_for(node) for node in outer if node not in weights}
        self._held = {node: TensorInput(node) for node in outer if node in weights}
        self.reads = {**self._fed, **self._held}
        self._restorers = [restorer(node.meta["val"]) for node in results]
        self._updates = self._updated_inputs(device)
        self._donated = [name for name, _ in self._updates.values()]
        target = open_like(device)
        self._stays_on_device = target.name != "cpu"
        self._run_program = self._compile([weights[node] for node in self._held], target, device)
        self._has_failed = False

    def _updated_inputs(self, device: Any) -> dict[int, tuple[str, int]]:
        """Find the results that are only copied back to an input, which nothing else reads.

        Return the name and the place of each one's input. The program may update it in place.
        """
        computed, places = set(self.nodes).difference(self.repeated), [*self._fed]
        updates = {}
        for at, result in enumerate(self.results):
            copy, *others = (user for user in result.users if user not in computed)
            if not others and copy.target is torch.ops.aten.copy_.default:
                old = copy.args[0]
                is_alone = old.op == "placeholder" and old.users.keys() <= {*computed, copy}
                if is_alone and old in self._fed and _is_on(device, old):
                    updates[at] = old.name, places.index(old)
        return updates

    def _compile(
        self, weights: Sequence[Any], target: Device, place: Any
    ) -> Callable[[Sequence[Any], dict[str, Any], Collection[str]], Mapping[str, Any]]:
        precision = "tf32" if place.type == "cuda" and _allows_tf32(self.nodes) else None
        if weights and self._options.freeze:
            device = SharingDevice(target)
            source_for = partial(self._frozen_source, device, place)
            return Frozen(weights, source_for, device, precision, self._options.quantize).run
        source = RegionSource(self.nodes, self.reads, self.results, {})
        program = compile_source(source, target, precision)
        if weights:
            held = [*self._held.values()]
            return Live(program, held, self._adopted, place, self._stays_on_device).run
        return lambda _, feeds, donated: program.run(feeds, donated)

    def _frozen_source(
        self, device: SharingDevice, place: Any, weights: Sequence[Any]
    ) -> RegionSource:
        arrays = {}
        for each, weight in zip(self._held.values(), weights, strict=True):
            if not each.admits(weight):
                raise InputError("a weight has changed its shape or type since it was traced")
            original = lent(each, weight, place) if self._stays_on_device else None
            arrays[each.port.name] = device.host_copy(each.feed(weight), original)
        return RegionSource(self.nodes, self.reads, self.results, arrays)

    def as_function(self) -> Callable[..., Sequence[Any]]:
        """FX needs a name for what it calls."""

        def compiled_part(*arguments: Any) -> Sequence[Any]:
            return self._call(arguments)

        return compiled_part

    def _call(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if self._has_failed:
            return self._in_pytorch(*arguments)
        try:
            return self._run(arguments)
        except (InputError, ExecutionError) as error:
            # On a GPU, PyTorch meets a bad index with an assertion, after which no call works.
            is_final = self._stays_on_device and isinstance(error, ExecutionError)
            if is_final or not self._options.fallback:
                raise
            # The data is at fault, so PyTorch most likely raises the error that eager mode would.
            results = self._in_pytorch(*arguments)
            self._options.fall_back(f"a call that failed ({describe(error)})")
        except Exception as error:
            self._options.fall_back(f"a part that failed ({describe(error)})", error)
            self._has_failed = True
            results = self._in_pytorch(*arguments)
        return results

    def _run(self, arguments: Sequence[Any]) -> list[Any]:
        feeds = {
            each.port.name: self._adopted(each.feed(argument))
            for each, argument in zip(self._fed.values(), arguments, strict=False)
        }
        if self._updates:
            return self._run_in_place(arguments, feeds)
        results = self._run_program(arguments[len(feeds) :], feeds, ())
        return [*map(operator.call, self._restorers, results.values())]

    def _run_in_place(self, arguments: Sequence[Any], feeds: dict[str, Any]) -> list[Any]:
        """An input that was updated where it lies is returned itself, so its copy back is free."""
        inputs, updated = [*self._fed.values()], {}
        for at, (name, place) in self._updates.items():
            feeds[name] = inputs[place].feed(arguments[place].detach())
            updated[arguments[place].data_ptr()] = at, arguments[place]
        stored = self._run_program(arguments[len(feeds) :], feeds, self._donated)
        results = [*map(operator.call, self._restorers, stored.values())]
        for at, result in enumerate(results):
            if result.numel() and (found := updated.get(result.data_ptr())):
                results[at] = found[1] if found[0] == at else result.clone()
        return results

    def _adopted(self, fed: Any) -> Any:
        return fed if self._stays_on_device or isinstance(fed, np.ndarray) else as_array(fed)

    @cached_property
    def _in_pytorch(self) -> Callable[..., Sequence[Any]]:
        graph = torch.fx.Graph()
        new = {node: graph.placeholder(node.name) for node in self.reads}
        for node in self.nodes:
            new[node] = graph.node_copy(node, new.__getitem__)
        graph.output([new[node] for node in self.results])
        run: Callable[..., Sequence[Any]] = torch.fx.GraphModule({}, graph).forward
        return run


def _allows_tf32(nodes: Sequence[Any]) -> bool:
    """The switch of convolutions is on by default, so it can only forbid TF32."""
    has_convolution = any(node.target is torch.ops.aten.convolution.default for node in nodes)
    switches = [torch.backends.cuda.matmul, *[torch.backends.cudnn.conv] * has_convolution]
    return all(each.fp32_precision == "tf32" for each in switches)


def _is_on(device: Any, node: Any) -> bool:
    return bool(getattr(node.meta["val"], "device", None) == device)
