"""The `onnx.backend` interface. Devices are "CPU", "CUDA" and "CUDA:N"."""

from planish.integrations.onnx_backend import (
    is_compatible,
    prepare,
    run_model,
    run_node,
    supports_device,
)

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]
