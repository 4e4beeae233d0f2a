"""Importing this registers every decoder."""

from planish.frontends.mxnet.operators import (  # noqa: F401
    arithmetic,
    creation,
    indexing,
    layers,
    normalization,
    reduction,
    sequences,
    views,
)
