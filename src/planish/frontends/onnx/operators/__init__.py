"""Decoders of ONNX operators, a module for each family. Importing a module registers its own.

These are what most networks are made of. The registry imports the others when it needs them.
"""

from planish.frontends.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    creation,
    indexing,
    linear,
    normalization,
    padding,
    pooling,
    reduction,
    views,
)
