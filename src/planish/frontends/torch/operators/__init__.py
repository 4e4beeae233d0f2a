"""Decoders for ATen's operators. Importing a module registers its own."""

from planish.frontends.torch.operators import (
    complex_numbers,
    creation,
    gradients,
    indexing,
    layers,
    matmuls,
    pointwise,
    ranks,
    recurrent,
    reduction,
    scalars,
    transformers,
    views,
    windows,
)

__all__ = [
    "complex_numbers",
    "creation",
    "gradients",
    "indexing",
    "layers",
    "matmuls",
    "pointwise",
    "ranks",
    "recurrent",
    "reduction",
    "scalars",
    "transformers",
    "views",
    "windows",
]
