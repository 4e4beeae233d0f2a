"""Names the operators that the user has registered, for code that must not import a front end."""

registered: set[tuple[str, str]] = set()
"""Each one's domain and name."""
