"""Which release of a package is installed."""


def version_of(package: str) -> str:
    from importlib import metadata  # Slow to import, and most commands never ask.

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
