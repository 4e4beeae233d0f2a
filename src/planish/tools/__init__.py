"""Does the work of the command line's run, compile, verify, bench and inspect."""
