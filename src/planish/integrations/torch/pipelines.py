"""`planish.accelerate`, which compiles the models of a diffusers pipeline."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar

import torch
from torch._dynamo.external_utils import wrap_inline

from planish.integrations.torch.backend import backend
from planish.integrations.torch.frozen import modules_of
from planish.integrations.torch.options import Options
from planish.quantization.ir.schemes import scheme_named

Model = TypeVar("Model")

_MOST_GRAPHS = 64
"""For each function. Past Dynamo's own limit of 8, a day's adapters and sizes would run eagerly."""
_CAST_LAYERS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def accelerate(
    model: Model, *, freeze: bool = False, fallback: bool = True, quantize: str | None = None
) -> Model:
    """Compile in place the models of a diffusers pipeline, or one module, and return it.

    Every module keeps its class and its attributes, so adapters load and unload as before.

    Args:
        freeze: pack weights once, and again when they change.
        fallback: let PyTorch run what planish cannot, with a warning, rather than raise an error.
        quantize: "int8", "int4" or "fp8", as for `planish.compile`. It implies `freeze`.
    """
    options: dict[str, Any] = {"freeze": freeze, "fallback": fallback}
    Options.of(options)
    options |= {} if quantize is None else {"freeze": True, "quantize": scheme_named(quantize)}
    modules = modules_of(model)
    allow_many_graphs()
    for module in modules:
        # Encoders of text and images are not diffusers' own, and run only once for each image.
        if module is model or any(kind.__name__ == "ModelMixin" for kind in type(module).__mro__):
            _cast_in_the_graph(module)
            for called in _called_parts(module):
                _compile_in_place(called, options)
    return model


def allow_many_graphs() -> None:
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)


def _compile_in_place(module: Any, options: dict[str, Any]) -> None:
    """Dynamo never starts in PyTorch's own code, so `Module.compile` skips a Sequential."""
    if type(module).forward.__module__.startswith("torch."):
        call = wrap_inline(module._call_impl)
        module._compiled_call_impl = torch.compile(call, backend=backend, options=options)
    else:
        module.compile(backend=backend, options=options)


def _called_parts(module: Any) -> list[Any]:
    """An autoencoder is never called whole, and a list of ControlNets may grow."""
    if hasattr(module, "decode"):
        halves = [getattr(module, name, None) for name in ("encoder", "decoder")]
        return [half for half in halves if isinstance(half, torch.nn.Module)] or [module]
    return list(getattr(module, "nets", [module]))


def _cast_in_the_graph(model: Any) -> None:
    """Make diffusers' layerwise casting traceable, so that kernels get the float8 weights.

    Its hooks convert each layer in place before and after every call, which Dynamo cannot trace.
    """
    for layer in model.modules():
        hooks = getattr(getattr(layer, "_diffusers_hook", None), "hooks", {})
        if type(layer) in _CAST_LAYERS and [*hooks] == ["layerwise_casting"]:
            layer.forward = partial(_cast_forward, layer, hooks["layerwise_casting"].compute_dtype)


def _cast_forward(layer: Any, dtype: Any, input: Any) -> Any:
    apply = torch.nn.functional.linear if type(layer) is torch.nn.Linear else layer._conv_forward
    return apply(
        input, layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
    )
