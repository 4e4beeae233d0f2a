"""One module for each subcommand: its docstring, `EXAMPLES`, `configure(parser)` and `main`."""
