"""One random model's kernels, compiled for a GPU that need not be there.

Triton's interpreter takes much that its compiler refuses, such as a loop that changes a type.
"""

from fuzz.graphs import random_model
from support.gpus import MI300

from planish.backends.gpu import build
from planish.backends.gpu.device import GpuDevice
from planish.backends.gpu.hardware import Hardware
from planish.executable.gpu.target import H100
from planish.frontends import read
from planish.jit.compiler import compile_source


class _Absent(Hardware):
    """Compiles every plan, and launches nothing."""

    def __init__(self, target):
        super().__init__()
        self.target = target

    def compile(self, sources):
        for source in sources:
            assert build.compiled(source, self.target).metadata.shared <= self.target.shared_bytes
        return super().compile(sources)

    def load(self, images):
        return [lambda *_: None] * len(images)

    def seconds(self, work):
        return 0


def check(seed):
    model, _, _ = random_model(seed)
    compile_source(read(model, None, None), GpuDevice(_Absent(MI300 if seed % 4 == 3 else H100)))
