"""Opens a TensorFlow model, from its files or from a saved program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from planish.frontends.dataflow import saved
from planish.frontends.dataflow.source import DataflowSource
from planish.frontends.files import Files
from planish.frontends.tensorflow import operators  # noqa: F401 - registers the decoders
from planish.frontends.tensorflow.model import load
from planish.frontends.tensorflow.registry import REGISTRY


def read(
    path: Path, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str] | None
) -> DataflowSource:
    files = Files(path)
    return DataflowSource(load(path, outputs, files), REGISTRY, files, shapes)


def restore(described: Any) -> DataflowSource:
    return DataflowSource(saved.restore(described), REGISTRY, Files(None), {})
