"""Turns a package that is not installed into the command that installs it (private)."""

import contextlib
from collections.abc import Iterator

from planish.errors import PlanishError


@contextlib.contextmanager
def needing(extra: str, user: str, kind: type[PlanishError] = PlanishError) -> Iterator[None]:
    """Surround imports that `user` needs, and that `extra` of pyproject.toml provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        advice = f"install it with: pip install 'planish[{extra}]'"
        raise kind(f"{user} needs the package {package}; {advice}") from None
