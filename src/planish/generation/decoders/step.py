"""One step of a transformers model over a paged KV cache, as a module that PyTorch can trace.

The model's own code does all the arithmetic. Only its cache and its masks are ours, and those it
takes through interfaces that every architecture shares.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from planish.errors import ModelError
from planish.generation.decoders.operators import read_pages, write_pages
from planish.generation.pages import PAGE_TOKENS

_RESCALED_ROTATIONS = ("dynamic", "longrope")
_patching = threading.RLock()


class Step(torch.nn.Module):  # type: ignore[misc]
    """With `widens`, 16-bit weights are stored as they are, and all else is float32."""

    def __init__(self, model: Any, *, widens: bool) -> None:
        super().__init__()
        self.model, self._widens = model, widens
        self._parameters_taken = inspect.signature(model.forward).parameters

    def forward(
        self, tokens: Any, positions: Any, pages: Any, wanted: Any, *caches: Any
    ) -> tuple[Any, ...]:
        """Return the logits at the `wanted` positions, and the updated caches.

        `tokens` and `positions` are [rows, new], and `pages` lists each row's. A cache is
        [pages, heads, PAGE_TOKENS, features]; with none, they are made as the model asks for them.
        """
        cache = _PagedCache(positions, pages, caches)
        is_trimmed = "logits_to_keep" in self._parameters_taken
        arguments = {"input_ids": tokens, "position_ids": positions, "use_cache": True}
        arguments["cache" if "cache" in self._parameters_taken else "past_key_values"] = cache
        with _masks_from(cache.mask):
            logits = self.plain(**arguments | ({"logits_to_keep": wanted} if is_trimmed else {}))
        if not cache.has_made_mask:
            raise ModelError("it does not make its attention mask with transformers' masking_utils")
        return logits if is_trimmed else logits[:, wanted], *cache.tensors

    def plain(self, **arguments: Any) -> Any:
        """Return the model's logits."""
        if self._widens and not torch.compiler.is_exporting():
            with _Widening():
                return self.model(**arguments).logits
        weights = self.model.named_parameters() if self._widens else ()
        wide = {name: x.float() for name, x in weights if x.is_floating_point()}
        return torch.func.functional_call(self.model, wide, (), arguments).logits


class _Widening(TorchFunctionMode):  # type: ignore[misc]
    """Gives each function its parameters in float32. All at once, they would triple the memory."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.nn.Parameter, _widened, (args, kwargs or {}))
        return function(*args, **kwargs)


def _widened(weight: Any) -> Any:
    return weight.float() if weight.is_floating_point() else weight


class _NoLayers(list[Any]):
    def __getitem__(self, _: Any) -> Any:
        raise ModelError("its state is not a KV cache")


class _PagedCache(transformers.Cache):  # type: ignore[misc]
    def __init__(self, positions: Any, pages: Any, tensors: Sequence[Any]) -> None:
        super().__init__(layers=_NoLayers())
        self._positions, self._pages, self.tensors = positions, pages, [*tensors]
        self._updates, self.has_made_mask = 0, False

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        return self._updated(keys), self._updated(values)

    def _updated(self, new: Any) -> Any:
        """Write [rows, heads, new, features], and return all of each row's pages in that form."""
        number, self._updates = self._updates, self._updates + 1
        if number == len(self.tensors):
            pool, (_, heads, _, features) = int(self._pages.max()) + 1, new.shape
            self.tensors.append(new.new_zeros(pool, heads, PAGE_TOKENS, features))
        self.tensors[number] = write_pages(self.tensors[number], new, self._pages, self._positions)
        return read_pages(self.tensors[number], self._pages)

    def mask(self, *, mask_function: Callable[..., Any], dtype: Any, **_: Any) -> Any:
        """The model says which positions see which: causal, in a window, or in chunks."""
        self.has_made_mask, device = True, self._positions.device
        row = torch.arange(self._positions.shape[0], device=device)[:, None, None, None]
        key = torch.arange(self._pages.shape[1] * PAGE_TOKENS, device=device)
        query = self._positions[:, None, :, None]
        is_seen = mask_function(row, 0, query, key) & (key <= query)
        return torch.where(is_seen, 0, -torch.inf).to(dtype)

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        """Rows differ in length, so the model must go by the positions that it is given."""
        return 0

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[Any, int]:
        return self._pages.shape[1] * PAGE_TOKENS, 0


@contextmanager
def _masks_from(mask: Callable[..., Any]) -> Iterator[None]:
    """The registry of masks is the whole process's, so other threads get the usual ones."""
    with _patching:
        usual, thread = ALL_MASK_ATTENTION_FUNCTIONS["eager"], threading.get_ident()

        def chosen(**arguments: Any) -> Any:
            return (mask if threading.get_ident() == thread else usual)(**arguments)

        ALL_MASK_ATTENTION_FUNCTIONS["eager"] = chosen
        try:
            yield
        finally:
            del ALL_MASK_ATTENTION_FUNCTIONS["eager"]


def rescaled_rotations(model: Any) -> list[Any]:
    """Return the rotary embeddings that change their frequencies once a text grows long."""
    return [x for x in model.modules() if getattr(x, "rope_type", None) in _RESCALED_ROTATIONS]


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    """Choose, for a while, the ways of running the model that can be traced."""
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.enter_context(patch.object(module, "training", False))
        for module in rescaled_rotations(model):
            undo.enter_context(patch.object(module, "rope_type", "default"))
        # Eager attention has all that a model does, such as soft caps and sinks.
        if (attention := model.config._attn_implementation) != "eager":
            model.set_attn_implementation("eager")
            undo.callback(model.set_attn_implementation, attention)
        experts = getattr(model.config, "_experts_implementation", None)
        if experts != "grouped_mm" and model._can_set_experts_implementation():
            model.set_experts_implementation("grouped_mm")
            undo.callback(model.set_experts_implementation, experts)
        yield
