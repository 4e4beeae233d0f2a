"""The errors that a user can cause."""

from planish.text import without_controls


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
