"""Writes edge_data/: NaN, odd attributes and bad indices, and what MXNet does with them.

Each case takes the vectors `x` and `i`. expected.json has each call's result, or null if MXNet
fails. Needs mxnet==1.9.1 and numpy<1.24.
"""

import os

os.environ["MXNET_MKLDNN_ENABLED"] = "0"

import json
from pathlib import Path

import mxnet as mx
import numpy as np

DATA, F, NAN, INF = Path(__file__).with_name("edge_data"), mx.sym, np.nan, np.inf
CALLS = [
    ([1, 2, 3, 4], [1, 2, 2, 3]),
    ([-1, 2, -7, 4], [2, 1, 0, 1]),
    ([NAN, 1, 3, NAN], [-1, 0, 1, 2]),
    ([-2, -3, NAN, NAN], [1, 1, 2, 4]),
    ([NAN, -INF, NAN, INF], [1, -5, 0, 0]),
]
x, i = F.var("x"), F.var("i")
image, rows, lengths = x.reshape([1, 1, 2, 2]), x.reshape([2, 2]), i.slice(0, 2)
steps, pair = x.reshape([2, 2, 1]), {"kernel": (1, 2)}
CASES = {
    "argmax": F.argmax(rows, axis=1),
    "argmin": F.argmin(rows, axis=1),
    "max": F.max(rows, axis=1),
    "min": F.min(rows, axis=1),
    "maximum": F.broadcast_maximum(x, F.flip(x, 0)),
    "minimum": F.minimum(x, 0),
    "relu": F.relu(x),
    "Activation": F.Activation(x, "relu"),
    "clip": F.clip(x, 0, 2),
    "max_pool": F.Pooling(image, pool_type="max", **pair),
    "global_max_pool": F.Pooling(image, pool_type="max", global_pool=True),
    **{f"lp_pool_{p}": F.Pooling(image, pool_type="lp", p_value=p, **pair) for p in (1, 2, 3)},
    **{f"take_{mode}": F.take(x, i, mode=mode) for mode in ("clip", "wrap", "raise")},
    "take_raise_axis": F.take(rows, lengths, axis=1, mode="raise"),
    **{f"pick_{mode}": F.pick(rows, lengths, mode=mode) for mode in ("clip", "wrap")},
    "Embedding": F.Embedding(i, rows, 2, 2),
    "gather_nd": F.gather_nd(x, i.reshape([1, 4])),
    "one_hot": F.one_hot(i, 3),
    "SequenceMask": F.SequenceMask(steps, F.abs(lengths), use_sequence_length=True),
    "softmax": F.softmax(rows, F.cast(F.clip(lengths, 0, 2), "int32"), use_length=True),
    "SoftmaxActivation": F.SoftmaxActivation(F.tanh(i).reshape([1, 2, 2])),
    "scale_height": F.contrib.BilinearResize2D(i.reshape([1, 1, 2, 2]), scale_height=1.5),
    "integer_scalar": F.cast(i, "int32") * 2.5,
    "integer_comparison": F.cast(i, "int32") >= 1.5,
}


def result(symbol, *given):
    feeds = {name: mx.nd.array(each) for name, each in zip("xi", given, strict=True)}
    try:
        [output] = symbol.bind(mx.cpu(), feeds, grad_req="null").forward()
        return output.asnumpy().tolist()
    except (mx.MXNetError, IndexError):
        return None


if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    group = F.Group([F.identity(symbol, name=name) for name, symbol in CASES.items()])
    (DATA / "edges-symbol.json").write_text(json.dumps(json.loads(group.tojson())))
    expected = {name: [result(symbol, *call) for call in CALLS] for name, symbol in CASES.items()}
    lines = (f"{json.dumps(k)}: {json.dumps(x)}" for k, x in {"calls": CALLS, **expected}.items())
    (DATA / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
