"""Which release of a package is installed."""

import contextlib


def version_of(package: str) -> str:
    from importlib import metadata  # Slow to import, and most commands never ask.

    for distribution in (package, f"{package}-cpu"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return "unknown"
