"""The errors that a user can cause."""

_CONTROLS = ((0x00, 0x08), (0x0B, 0x1F), (0x7F, 0x9F), (0x202A, 0x202E), (0x2066, 0x2069))
"""What a terminal acts on, but for tabs and newlines, and what reorders the text around it."""
_ESCAPES = {n: ascii(chr(n))[1:-1] for first, last in _CONTROLS for n in range(first, last + 1)}


def without_controls(text: str) -> str:
    """Escape the control codes in a message of any number of lines."""
    return text.translate(_ESCAPES)


class PlanishError(Exception):
    """Base of every error that a user can cause."""

    def __str__(self) -> str:
        return without_controls(super().__str__())  # It may hold a model's names.


class ModelError(PlanishError):
    """The model is malformed, or uses something that planish does not support."""


class InputError(PlanishError):
    """An argument or an input does not suit the model."""


class DeviceError(PlanishError):
    """The device, or something it needs, is not there."""


class ExecutionError(PlanishError):
    """A run failed on its data: a bad index, a zero divisor, memory that cannot be had."""
