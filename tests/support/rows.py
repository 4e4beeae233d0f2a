"""A model of token sequences of any length, and rows for it."""

import numpy as np
from support.onnx_text import parse

WORDS, WIDTH = 50, 16


def encoder(width=WIDTH, layers=1, batch="batch"):
    """Return the model, and what it makes of one row."""
    random = np.random.default_rng(0)
    table = random.normal(size=(WORDS, width)).astype(np.float32)
    w = (random.normal(size=(width, width)) / width**0.5).astype(np.float32)
    steps = " ".join(f"p{n} = MatMul(h{n}, w) h{n + 1} = Tanh(p{n})" for n in range(layers))
    model = parse(
        f"""
        g (int64[{batch}, length] ids)
        => (float[{batch}, {width}] pooled, float[{batch}, length] top)
        <int64[1] one = {{1}}, int64[1] two = {{2}}> {{
            h0 = Gather(table, ids) {steps}
            pooled = ReduceSum<keepdims = 0>(h{layers}, one)
            top = ReduceMax<keepdims = 0>(h{layers}, two)
        }}""",
        table=table,
        w=w,
    )

    def meaning(ids):
        hidden = table[ids]
        for _ in range(layers):
            hidden = np.tanh(hidden @ w)
        return {"pooled": hidden.sum(axis=0), "top": hidden.max(axis=1)}

    return model, meaning


def sentences(count, lengths=(1, 3, 4), seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(WORDS, size=random.choice(lengths)).tolist() for _ in range(count)]


def assert_rows(results, rows, meaning):
    """`results` has a column for each output."""
    for name in ("pooled", "top"):
        for got, ids in zip(results[name], rows, strict=True):
            np.testing.assert_allclose(got, meaning(ids)[name], rtol=1e-4, atol=1e-4)
