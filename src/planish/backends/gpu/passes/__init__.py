"""The passes that only a GPU needs. `GpuDevice` lists them in order."""
