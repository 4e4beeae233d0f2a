"""GPUs that the tests compile for, besides the back end's own H100."""

from planish.backends.gpu.target import Target

MI300 = Target("hip", "gfx942", warp_size=64, processors=304, shared_bytes=64 << 10)
