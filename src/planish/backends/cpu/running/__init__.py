"""Runs compiled segments. A loaded program needs this, and no part of the compiler."""
