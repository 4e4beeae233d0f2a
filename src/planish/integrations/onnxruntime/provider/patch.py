"""planish.patch_onnxruntime: puts the provider first in the sessions that others create."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from planish.errors import DeviceError
from planish.extras import needing
from planish.integrations.onnxruntime.provider.api import NAME, VERSION
from planish.integrations.onnxruntime.provider.initializers import MARK, is_set
from planish.integrations.onnxruntime.provider.plugin import execution_provider_library

_ON_THE_CPU = {"CPUExecutionProvider", "AzureExecutionProvider", NAME}
_patching = threading.Lock()
_given_provider: weakref.WeakSet[Any] = weakref.WeakSet()
"""Session options to which the provider has been added."""


def patch_onnxruntime() -> None:
    """Have every later `onnxruntime.InferenceSession` on the CPU use planish's provider first.

    Sessions stay ONNX Runtime's own, and it runs the nodes that planish does not claim.
    """
    with needing("onnxruntime", "planish.patch_onnxruntime"):
        import onnxruntime
    if not hasattr(onnxruntime, "get_ep_devices") or onnxruntime.__version__.startswith("1.22."):
        found = onnxruntime.__version__
        raise DeviceError(f"the provider needs ONNX Runtime 1.{VERSION} or later, not {found}")
    # Not `onnxruntime.InferenceSession`, which a program may have replaced.
    session = onnxruntime.capi.onnxruntime_inference_collection.InferenceSession
    with _patching:
        if not _devices(onnxruntime):
            onnxruntime.register_execution_provider_library(NAME, execution_provider_library())
        if not hasattr(session._create_inference_session, "uses_planish"):
            session._create_inference_session = _wrap(
                onnxruntime, session._create_inference_session
            )


def _devices(onnxruntime: Any) -> list[Any]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]


def _wrap(onnxruntime: Any, create: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(create)
    def create_session(
        session: Any, providers: Any, options: Any, *more: Any, **named: Any
    ) -> None:
        if _suits(onnxruntime, session, providers):
            providers, options = _put_first(onnxruntime, session, providers, options)
        create(session, providers, options, *more, **named)

    vars(create_session)["uses_planish"] = True
    return create_session


def _is_written_out(settings: Any) -> bool:
    """ONNX Runtime cannot write out a model that has planish's compiled nodes."""
    return is_set(settings, "ep.context_enable") or bool(settings.optimized_model_filepath)


def _suits(onnxruntime: Any, session: Any, providers: Any) -> bool:
    """Leave alone a session that is for an accelerator, or is falling back after a failure."""
    settings = session._sess_options
    if providers is not None and (
        providers is getattr(session, "_fallback_providers", None)
        or not isinstance(providers, list | tuple)
    ):
        return False
    if settings is not None:
        has_own = settings.has_providers() and settings not in _given_provider
        if is_set(settings, MARK) or _is_written_out(settings) or (has_own and not providers):
            return False
    names = [x[0] if isinstance(x, tuple) and x else x for x in providers or ()]
    available = onnxruntime.get_available_providers()
    return NAME not in names and all(x in _ON_THE_CPU for x in available if x in names)


def _put_first(
    onnxruntime: Any, session: Any, providers: Sequence[Any] | None, options: Any
) -> tuple[Any, Any]:
    settings = session._sess_options
    own = {"threads": str(max(settings.intra_op_num_threads, 0) if settings else 0)}
    if NAME in onnxruntime.get_available_providers():
        if providers and options is not None:
            return [NAME, *providers], [own, *options]
        return [(NAME, own), *(providers or ["CPUExecutionProvider"])], None
    # The first releases with plug-ins take one only through the session's options.
    settings = session._sess_options = settings or onnxruntime.SessionOptions()
    if settings not in _given_provider:
        settings.add_provider_for_devices(_devices(onnxruntime)[:1], own)
        _given_provider.add(settings)
    return None, None
