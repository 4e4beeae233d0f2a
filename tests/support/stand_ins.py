"""Small models and inputs, under the names that the manual's examples take for granted."""

import importlib.metadata
import shutil
from pathlib import Path

import numpy as np
import onnx
from support.arrays import noise
from support.onnx_text import parse

import planish

TESTS = Path(__file__).parents[1]
_COPIES = {
    "frozen.pb": "frontends/tensorflow/data/keras_frozen.pb",
    "exported": "frontends/tensorflow/data/version_1",
    "resnet-symbol.json": "frontends/mxnet/data/resnet-symbol.json",
    "resnet-0012.params": "frontends/mxnet/data/resnet-0012.params",
    "pyproject.toml": "../pyproject.toml",
}
_MODELS = {
    "model.onnx": """model (int64[batch, n] input_ids) => (float[batch, n, 32] logits) {
        embedded = Gather(table, input_ids)
        logits = MatMul(embedded, w)
    }""",
    "decoder.onnx": """decoder (
        int64[1, new] input_ids, int64[1, all] attention_mask, float[1, old, 32] past_key_values_0
    ) => (float[1, all, 32] present_0) {
        embedded = Gather(table, input_ids)
        present_0 = Concat<axis = 1>(past_key_values_0, embedded)
    }""",
}


def provide(code):
    """Write the files in the current folder, and return the variables that `code` may use."""
    for name, text in _MODELS.items():
        onnx.save(parse(text, table=noise(50, 32), w=noise(32, 32)), name)
    for name, place in _COPIES.items():
        (shutil.copytree if (TESTS / place).is_dir() else shutil.copy)(TESTS / place, name)
    ids = np.arange(8)[None]
    for name in ("in.npz", "inputs.npz", "photos.npz"):
        np.savez(name, input_ids=ids)
    names = {
        "planish": planish,
        "ids": ids,
        "mask": np.ones_like(ids),
        "caches": {"past_key_values_0": noise(1, 0, 32)},
        "batches": [{"input_ids": ids}],
        "image": noise(2, 7, 6, 3),
        "data": noise(1, 3, 224, 224),
    }
    # These take long to import.
    if ".parquet" in code:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"input_ids": list(ids)}), "rows.parquet")
    if "torch." in code:
        import torch

        from planish.integrations.torch.backend import backend

        is_installed = any(importlib.metadata.distributions(name="planish"))
        if not is_installed and "planish" not in torch.compiler.list_backends():  # No entry point.
            torch._dynamo.register_backend(backend, name="planish")

        class Model(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x)

        names |= {"torch": torch, "model": Model(4, 4), "x": torch.ones(2, 4)}
    return names
