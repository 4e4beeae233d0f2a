"""The Executable: a compiled graph as plain data, between the back ends and the runtime."""
