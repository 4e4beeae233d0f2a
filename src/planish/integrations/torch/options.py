"""The options of `torch.compile(..., backend="planish", options=...)`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from planish.errors import InputError, ModelError
from planish.quantization.ir.schemes import scheme_named


@dataclass(frozen=True)
class Options:
    fallback: bool = True
    """Whether PyTorch runs what planish cannot, with a warning. If not, that is an error."""
    freeze: bool = False
    """Whether parameters and buffers are folded and packed once, and not on every call."""
    quantize: str | None = None
    """The type to which weights are rounded as they are packed. It implies `freeze`."""

    @staticmethod
    def of(given: Mapping[str, Any] | None) -> Options:
        names = [field.name for field in fields(Options)]
        given = dict(given or {})
        for name, value in given.items():
            if name not in names:
                raise InputError(f"planish has no option {name!r}; it has {names}")
            if name != "quantize" and not isinstance(value, bool):
                raise InputError(f"the option {name!r} must be True or False, not {value!r}")
        if given.get("quantize") is not None:
            scheme_named(given["quantize"])
            if not given.setdefault("freeze", True):
                raise InputError("'quantize' rounds the weights once, so it needs freeze=True")
        return Options(**given)

    @property
    def reads_packed_weights(self) -> bool:
        """Unfrozen, they would be unpacked on each call, which PyTorch's own kernels avoid."""
        return self.freeze or not self.fallback

    def fall_back(self, reason: str, cause: BaseException | None = None) -> None:
        """Say that PyTorch is about to run something, or refuse to let it."""
        if not self.fallback:
            raise ModelError(f"planish cannot compile {reason}") from cause
        warnings.warn(f"planish leaves to PyTorch {reason}", stacklevel=1)


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
