"""Back ends (private): each compiles a graph to an Executable for one kind of device."""
