"""All of a C library that depends on the operating system."""
