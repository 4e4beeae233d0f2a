"""Low-precision number formats, as expressions of the IR."""
