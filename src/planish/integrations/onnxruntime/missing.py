"""The error for the parts of ONNX Runtime's interface that planish lacks."""

from typing import TYPE_CHECKING

from planish.errors import PlanishError


class MissingError(PlanishError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


class Partial:
    """A class that has only some of the members of ONNX Runtime's class of that name."""

    __slots__ = ()

    if not TYPE_CHECKING:  # Or a type checker would take any misspelt name for a member.

        def __getattr__(self, name: str) -> object:
            has = ", ".join(member for member in dir(type(self)) if not member.startswith("_"))
            raise MissingError(f"planish's {type(self).__name__} has no {name!r}; it has {has}")
