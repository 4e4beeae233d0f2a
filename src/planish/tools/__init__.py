"""What the command line's verify, bench and inspect do."""
