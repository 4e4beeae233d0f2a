"""`quantize=`: quantises the weights of a graph, whatever format it came from."""
