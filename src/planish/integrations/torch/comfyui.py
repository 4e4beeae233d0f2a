"""The ComfyUI node. ComfyUI finds it through the folder `comfyui_planish` of the repository."""

from __future__ import annotations

from typing import Any

from planish.integrations.torch.backend import backend
from planish.integrations.torch.pipelines import allow_many_graphs


class CompileModel:
    """Weights are not frozen, for ComfyUI may overwrite them between two steps of a sampler."""

    CATEGORY = "planish"
    DESCRIPTION = "Compiles the diffusion model with planish. Patches and LoRAs keep working."
    FUNCTION = "compile"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def compile(self, model: Any) -> tuple[Any]:
        from comfy_api.torch_helpers import set_torch_compile_wrapper

        allow_many_graphs()
        patched = model.clone()
        set_torch_compile_wrapper(patched, backend=backend)
        return (patched,)
