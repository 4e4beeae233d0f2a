"""Maps execution providers to planish's devices."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from planish.errors import DeviceError, InputError
from planish.jit.devices import open_device

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_GPU_PROVIDERS = (
    _CUDA,
    "MIGraphXExecutionProvider",
    "ROCMExecutionProvider",
    "TensorrtExecutionProvider",
)

Provider = str | tuple[str, Mapping[str, Any]]


def get_available_providers() -> list[str]:
    """Return the providers that a session can use here, the fastest first."""
    try:
        open_device("cuda")
    except DeviceError:
        return [_CPU]
    return [_CUDA, _CPU]


def get_device() -> str:
    """Return "GPU" if a session can use one here, and otherwise "CPU"."""
    return "GPU" if _CUDA in get_available_providers() else "CPU"


def first_available(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> tuple[str, dict[str, dict[str, str]]]:
    """Return a device, and the providers in use with their options."""
    are_lists = all(isinstance(each, list | tuple) for each in (providers, options or ()))
    if not are_lists or (options and len(options) != len(providers)):
        raise InputError("providers must be a list, and provider_options one of the same length")
    for place, provider in enumerate(providers):
        name, settings = _with_settings(provider, options[place] if options else {})
        if name == _CPU:
            break
        settings = {"device_id": "0"} | settings
        try:
            if name not in _GPU_PROVIDERS:
                raise DeviceError("planish has none like it")
            open_device(device := f"cuda:{settings['device_id']}")
        except DeviceError as error:
            warnings.warn(f"provider {name!r} is not available: {error}", stacklevel=4)
        else:
            return device, {name: settings, _CPU: {}}
    return "cpu", {_CPU: {}}


def _with_settings(provider: object, given: object) -> tuple[str, dict[str, str]]:
    """ONNX Runtime keeps each setting as a string."""
    match (provider, given) if isinstance(provider, str) else provider:
        case (str(name), Mapping() as settings):
            return name, {key: str(value) for key, value in settings.items()}
    raise InputError(f"expected a provider's name with a dict of options, not {provider!r}")
