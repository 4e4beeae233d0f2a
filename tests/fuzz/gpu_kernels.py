"""One random model's kernels, compiled for a GPU that need not be there.

Triton's interpreter takes much that its compiler refuses, such as a loop that changes a type.
"""

from fuzz.graphs import random_model
from support.gpus import MI300

from planish.backends.gpu.backend import GpuBackend
from planish.executable.gpu.target import H100
from planish.executable.guards import NeedsExampleError
from planish.frontends import read
from planish.runtime.gpu.modules import opened


def check(seed):
    model, _, _ = random_model(seed)
    target = MI300 if seed % 4 == 3 else H100
    try:
        graph, guards = read(model, None, None).build(None)
    except NeedsExampleError:
        return
    for code in [*GpuBackend(target).build(graph, guards).code.values()][:1]:
        for image in code.images.values():
            assert opened(image, target).metadata.shared <= target.shared_bytes
