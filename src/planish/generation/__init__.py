"""Text generation: the paged KV cache, the scheduler, sampling, Generator and its server."""
