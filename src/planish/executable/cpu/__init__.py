"""The CPU's part of an Executable: object code, its ABI and its instruction set."""
