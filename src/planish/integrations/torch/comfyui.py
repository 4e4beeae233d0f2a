"""The ComfyUI node. ComfyUI finds it through the folder `comfyui_planish` of the repository."""

from __future__ import annotations

import inspect
from typing import Any

from planish.integrations.torch.backend import backend
from planish.integrations.torch.options import Options
from planish.integrations.torch.pipelines import allow_many_graphs
from planish.quantization.ir.schemes import SCHEMES

_UNQUANTIZED = "none"


class CompileModel:
    """Weights are frozen only to be quantised, for ComfyUI may move them between two steps."""

    CATEGORY = "planish"
    DESCRIPTION = "Compiles the diffusion model with planish. Patches and LoRAs keep working."
    FUNCTION = "compile"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "Rounds the weights of matmuls to this type, in a copy beside the model's own."
        quantize = [_UNQUANTIZED, *SCHEMES], {"default": _UNQUANTIZED, "tooltip": tooltip}
        return {"required": {"model": ("MODEL",)}, "optional": {"quantize": quantize}}

    def compile(self, model: Any, quantize: str = _UNQUANTIZED) -> tuple[Any]:
        from comfy_api.torch_helpers import set_torch_compile_wrapper

        options = None if quantize == _UNQUANTIZED else {"quantize": quantize}
        Options.of(options)
        allow_many_graphs()
        # Dynamo cannot trace dynamic VRAM, which loads each weight as its layer runs.
        is_dynamic = "disable_dynamic" in inspect.signature(model.clone).parameters
        patched = model.clone(disable_dynamic=True) if is_dynamic else model.clone()
        set_torch_compile_wrapper(patched, backend=backend, options=options)
        return (patched,)
