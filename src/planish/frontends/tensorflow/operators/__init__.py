"""Importing this registers every decoder."""

from planish.frontends.tensorflow.operators import (  # noqa: F401
    arithmetic,
    checks,
    control,
    creation,
    images,
    indexing,
    layers,
    lists,
    reduction,
    variables,
    views,
)
