"""A compiled GPU segment as plain data."""
