"""Compiles a run of a graph's nodes to one program, and calls it with PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch

from planish.errors import ExecutionError, InputError, PlanishError
from planish.frontends.torch.region import RegionSource, TensorInput, input_for
from planish.integrations.torch.fingerprints import Watch
from planish.integrations.torch.frozen import Frozen
from planish.integrations.torch.live import Live
from planish.integrations.torch.options import Options, describe
from planish.integrations.torch.sharing import SharingDevice, lent
from planish.integrations.torch.shortcuts import Shortcut, key_function, shortcut_for
from planish.integrations.torch.signature import BoundProgram, Signature
from planish.integrations.torch.stamps import Tensors
from planish.jit.compiler import compile_source
from planish.jit.devices import open_device
from planish.runtime.device import Device
from planish.runtime.straight import picker
from planish.system.cores import usable_cores

_MOST_SHORTCUTS = 256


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
        self.nodes, self.repeated, self._options = nodes, repeated, options
        inside = set(nodes)
        outer = {n: None for node in nodes for n in node.all_input_nodes if n not in inside}
        if not options.freeze and not any(_is_on(device, n) for n in outer if n not in weights):
            weights = {}  # A program that is fed nothing on its GPU answers on the host.
        copies = _copies_back(results, inside.difference(repeated), outer, device)
        self.copies = [*copies.values()]
        """The nodes that change inputs, and that the part sees to itself."""
        self.results = [node for node in results if node not in copies]
        self._outputs = [*self.results, *copies]
        self._held = {node: TensorInput(node) for node in outer if node in weights}
        state = {copy.args[0]: TensorInput(copy.args[0]) for copy in self.copies}
        fed = {node: input_for(node) for node in outer if node not in weights and node not in state}
        self.reads = {**fed, **self._held, **state}
        inputs = [[*group.values()] for group in (fed, self._held, state)]
        traced = [node.meta["val"] for node in self._outputs]
        self._signature = Signature(open_like(device), device, inputs, traced)
        self._shortcuts: dict[object, Shortcut | bool] = {}
        """True for a key that has been seen once, and False for one that can have no shortcut."""
        self._bound = self._compile(tuple(weights[node] for node in self._held))
        self._has_failed = False

    def _compile(self, weights: Tensors) -> Callable[[Tensors], BoundProgram]:
        target, place, options = self._signature.device, self._signature.place, self._options
        precision = "tf32" if place.type == "cuda" and _allows_tf32(self.nodes) else None
        forget = self._shortcuts.clear
        if weights and options.freeze:
            device = SharingDevice(target)
            source_for = partial(self._frozen_source, device, place)
            return Frozen(weights, source_for, device, precision, options.quantize, forget).bound
        source = RegionSource(self.nodes, self.reads, self._outputs, {})
        program = compile_source(source, target, precision)
        if not weights:
            return lambda _: BoundProgram(program)
        return Live(program, self._signature, forget).bound

    def _frozen_source(self, device: SharingDevice, place: Any, weights: Tensors) -> RegionSource:
        arrays = {}
        for each, weight in zip(self._held.values(), weights, strict=True):
            if not each.admits(weight):
                raise InputError("a weight has changed its shape or type since it was traced")
            original = lent(each, weight, place) if self._signature.is_gpu else None
            arrays[each.port.name] = device.host_copy(each.feed(weight), original)
        return RegionSource(self.nodes, self.reads, self._outputs, arrays)

    def as_function(self, given: Sequence[Any]) -> Callable[..., Sequence[Any]]:
        """Return a function of the values of these nodes: a tuple of some, and then the rest."""
        place_of = {node: at for at, node in enumerate(given)}
        places = [place_of[node] for node in self.reads]
        watch = Watch.version if self._options.freeze else Watch.address
        key_of, shortcut_of = key_function(self._signature, places, watch), self._shortcuts.get
        pick = picker(places)

        def compiled_part(arguments: Tensors, *others: Any) -> Sequence[Any]:
            values = arguments + others
            if self._has_failed:
                return self._in_pytorch(*pick(values))
            try:
                shortcut = shortcut_of(key := key_of(values))
                if callable(shortcut) and (results := shortcut(values)) is not None:
                    return results
                return self._call(values, (*pick(values),), places, key)
            except Exception as error:
                return self._recover(error, pick(values))

        return compiled_part

    def _call(
        self, values: Tensors, arguments: Tensors, places: Sequence[int], key: object
    ) -> list[Any]:
        """A shortcut is made at the second call, for state that moves would never take it."""
        signature, shortcuts = self._signature, self._shortcuts
        bound = self._bound(arguments[signature.weights.start : signature.weights.stop])
        results, in_place = signature.call(bound, arguments)
        if len(shortcuts) >= _MOST_SHORTCUTS:
            shortcuts.clear()
        if shortcuts.get(key) is True:
            shortcuts[key] = False
            with suppress(PlanishError, MemoryError):  # The call itself must not be made again.
                shortcuts[key] = shortcut_for(signature, bound, places, values, in_place) or False
        elif key and bound.lasts:
            shortcuts.setdefault(key, True)
        return results

    def _recover(self, error: Exception, arguments: Sequence[Any]) -> Sequence[Any]:
        if isinstance(error, MemoryError):
            error = ExecutionError(f"out of memory: {error}")
        if not isinstance(error, InputError | ExecutionError):
            self._options.fall_back(f"a part that failed ({describe(error)})", error)
            self._has_failed = True
            return self._in_pytorch(*arguments)
        # On a GPU, PyTorch meets a bad index with an assertion, after which no call works.
        is_final = self._signature.is_gpu and isinstance(error, ExecutionError)
        if is_final or not self._options.fallback:
            raise error
        # The data is at fault, so PyTorch most likely raises the error that eager mode would.
        results = self._in_pytorch(*arguments)
        self._options.fall_back(f"a call that failed ({describe(error)})")
        return results

    @cached_property
    def _in_pytorch(self) -> Callable[..., Sequence[Any]]:
        graph = torch.fx.Graph()
        new = {node: graph.placeholder(node.name) for node in self.reads}
        for node in (*self.nodes, *self.copies):
            new[node] = graph.node_copy(node, new.__getitem__)
        graph.output([new[node] for node in self.results])
        run: Callable[..., Sequence[Any]] = torch.fx.GraphModule({}, graph).forward
        return run


def _copies_back(
    results: Sequence[Any], computed: Collection[Any], read: Collection[Any], device: Any
) -> dict[Any, Any]:
    """Find the results that are only copied back to an input, which nothing else reads.

    Return the `copy_` of each. The program may update that input in place.
    """
    copies = {}
    for result in results:
        copy, *others = (user for user in result.users if user not in computed)
        if not others and copy.target is torch.ops.aten.copy_.default:
            old = copy.args[0]
            is_alone = all(user in computed or user is copy for user in old.users)
            if old.op == "placeholder" and is_alone and old in read and _is_on(device, old):
                copies[result] = copy
    return copies


def _allows_tf32(nodes: Sequence[Any]) -> bool:
    """The switch of convolutions is on by default, so it can only forbid TF32."""
    has_convolution = any(node.target is torch.ops.aten.convolution.default for node in nodes)
    switches = [torch.backends.cuda.matmul, *[torch.backends.cudnn.conv] * has_convolution]
    return all(each.fp32_precision == "tf32" for each in switches)


def _is_on(device: Any, node: Any) -> bool:
    return bool(getattr(node.meta["val"], "device", None) == device)
