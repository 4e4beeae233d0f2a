"""Decoders for ATen's operators. Importing a module registers its own."""

from planish.frontends.torch.operators import (
    creation,
    indexing,
    layers,
    pointwise,
    reduction,
    scalars,
    transformers,
    views,
    windows,
)

__all__ = [
    "creation",
    "indexing",
    "layers",
    "pointwise",
    "reduction",
    "scalars",
    "transformers",
    "views",
    "windows",
]
