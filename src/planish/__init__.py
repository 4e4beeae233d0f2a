"""planish, an inference compiler.

`__version__` and the names in `__all__` are the public interface. Every other submodule is private
and may change, as is any member whose name starts with an underscore.
"""

import importlib
from typing import TYPE_CHECKING, Any

from planish.errors import PlanishError
from planish.extras import needing

if TYPE_CHECKING:
    from planish import backend
    from planish.data.predictor import Predictor
    from planish.frontends.onnx.custom import register_operator
    from planish.generation.generator import Generator
    from planish.integrations.onnxruntime.binding import IOBinding
    from planish.integrations.onnxruntime.options import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        set_default_logger_severity,
    )
    from planish.integrations.onnxruntime.provider.patch import patch_onnxruntime
    from planish.integrations.onnxruntime.provider.plugin import execution_provider_library
    from planish.integrations.onnxruntime.providers import get_available_providers, get_device
    from planish.integrations.onnxruntime.session import InferenceSession
    from planish.integrations.onnxruntime.values import OrtValue
    from planish.integrations.torch.frozen import refresh
    from planish.integrations.torch.pipelines import accelerate
    from planish.jit.compiler import compile
    from planish.jit.loader import load
    from planish.jit.program import Program
    from planish.quantization.onnx.pipeline import quantize

    __version__: str

__all__ = [
    "ExecutionMode",
    "Generator",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "OrtValue",
    "PlanishError",
    "Predictor",
    "Program",
    "RunOptions",
    "SessionOptions",
    "accelerate",
    "backend",
    "compile",
    "execution_provider_library",
    "get_available_providers",
    "get_device",
    "load",
    "patch_onnxruntime",
    "quantize",
    "refresh",
    "register_operator",
    "set_default_logger_severity",
]

# Imported on first use, so that `import planish` loads no framework.
_HOMES = {
    "IOBinding": "planish.integrations.onnxruntime.binding",
    "ExecutionMode": "planish.integrations.onnxruntime.options",
    "GraphOptimizationLevel": "planish.integrations.onnxruntime.options",
    "RunOptions": "planish.integrations.onnxruntime.options",
    "SessionOptions": "planish.integrations.onnxruntime.options",
    "set_default_logger_severity": "planish.integrations.onnxruntime.options",
    "get_available_providers": "planish.integrations.onnxruntime.providers",
    "get_device": "planish.integrations.onnxruntime.providers",
    "execution_provider_library": "planish.integrations.onnxruntime.provider.plugin",
    "patch_onnxruntime": "planish.integrations.onnxruntime.provider.patch",
    "InferenceSession": "planish.integrations.onnxruntime.session",
    "OrtValue": "planish.integrations.onnxruntime.values",
    "register_operator": "planish.frontends.onnx.custom",
    "accelerate": "planish.integrations.torch.pipelines",
    "refresh": "planish.integrations.torch.frozen",
    "Generator": "planish.generation.generator",
    "Predictor": "planish.data.predictor",
    "Program": "planish.jit.program",
    "compile": "planish.jit.compiler",
    "load": "planish.jit.loader",
    "quantize": "planish.quantization.onnx.pipeline",
}


def _find(name: str) -> Any:
    if name == "backend":
        return importlib.import_module("planish.backend")
    if name == "__version__":
        return importlib.import_module("planish.system.versions").version_of("planish")
    if name not in _HOMES:
        raise AttributeError(f"module 'planish' has no attribute {name!r}")
    if _HOMES[name].startswith("planish.integrations.torch."):
        try:
            with needing("torch", f"planish.{name}"):
                importlib.import_module("torch")
        except PlanishError as error:
            return _refusing(str(error))
    return getattr(importlib.import_module(_HOMES[name]), name)


def _refusing(reason: str) -> Any:
    """Only a call fails, so that `from planish import *` and `help` work without the extra."""

    def refuse(*_: object, **__: object) -> None:
        raise PlanishError(reason)

    return refuse


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Or a type checker would take any misspelt name for one of these.
    __getattr__ = _find
