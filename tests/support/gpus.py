"""GPUs that the tests compile for, besides the back end's own H100."""

from planish.executable.gpu.target import Target

L4 = Target("cuda", 89, warp_size=32, processors=58, shared_bytes=99 << 10)
MI300 = Target("hip", "gfx942", warp_size=64, processors=304, shared_bytes=64 << 10)
