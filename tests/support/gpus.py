"""GPUs that the tests compile for, besides the back end's own H100."""

from planish.executable.gpu.target import Target

T4 = Target("cuda", 75, warp_size=32, processors=40, shared_bytes=64 << 10)
A100 = Target("cuda", 80, warp_size=32, processors=108, shared_bytes=163 << 10)
L4 = Target("cuda", 89, warp_size=32, processors=58, shared_bytes=99 << 10)
B200 = Target("cuda", 100, warp_size=32, processors=148, shared_bytes=227 << 10)
RTX5090 = Target("cuda", 120, warp_size=32, processors=170, shared_bytes=99 << 10)
MI300 = Target("hip", "gfx942", warp_size=64, processors=304, shared_bytes=64 << 10)
