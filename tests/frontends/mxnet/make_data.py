"""Writes data/, and what MXNet computes from it. Needs mxnet==1.9.1 and numpy<1.24.

An .npz holds arrays under "case|call|in|name" and "case|call|out|name".
"""

import inspect
import json
import shutil
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet.gluon import HybridBlock, nn, rnn
from mxnet.gluon.model_zoo import vision
from operator_cases import CALLS, CASES, PARAMETERS, noise

DATA = Path(__file__).with_name("data")
recorded = {}


def record(case, symbol, parameters, calls):
    for call, feeds in enumerate(calls):
        arrays = {
            name: mx.nd.array(x, dtype=x.dtype) for name, x in {**parameters, **feeds}.items()
        }
        arguments = {name: arrays[name] for name in symbol.list_arguments()}
        states = {name: arrays[name] for name in symbol.list_auxiliary_states()}
        outputs = symbol.bind(mx.cpu(), arguments, aux_states=states, grad_req="null").forward()
        results = dict(zip(symbol.list_outputs(), (x.asnumpy() for x in outputs), strict=True))
        for side, values in (("in", feeds), ("out", results)):
            recorded.update(
                {
                    f"{case}|{call}|{side}|{name}": x
                    for name, x in values.items()
                    if not name.endswith("label")
                }
            )


def operators():
    groups = []
    for case in CASES:
        names = inspect.signature(case).parameters
        groups.append(mx.sym.Group(case(*map(mx.sym.var, names))))
        calls = [{name: given[name] for name in names} for given in CALLS]
        record(f"operators/{case.__name__}", groups[-1], PARAMETERS, calls)
    (DATA / "operators-symbol.json").write_text(
        json.dumps(json.loads(mx.sym.Group(groups).tojson()))
    )
    mx.nd.save(
        str(DATA / "operators-0000.params"), {k: mx.nd.array(x) for k, x in PARAMETERS.items()}
    )


def export(name, block, calls, epoch=0):
    block.initialize(mx.init.Xavier(magnitude=4))
    block.hybridize()
    block(*map(mx.nd.array, calls[0].values()))
    for key, parameter in block.collect_params(".*(bias|beta|gamma|mean|var)").items():
        values = noise(*parameter.shape) / 4
        parameter.set_data(np.exp(values) if key.endswith(("gamma", "var")) else values)
    block.export(str(DATA / name), epoch)
    symbol, arguments, states = mx.model.load_checkpoint(str(DATA / name), epoch)
    record(name, symbol, {k: x.asnumpy() for k, x in {**arguments, **states}.items()}, calls)


class Transformer(HybridBlock):
    """A block as GluonNLP writes it."""

    def __init__(self):
        super().__init__()
        with self.name_scope():
            self.embed, self.norm = nn.Embedding(11, 8), nn.LayerNorm()
            self.project, self.feed = nn.Dense(24, flatten=False), nn.Dense(8, flatten=False)
            self.gelu = nn.GELU()

    def hybrid_forward(self, F, ids, mask):
        x = self.embed(ids)
        q, k, v = (
            part.reshape((0, 0, 2, -1)).transpose((0, 2, 1, 3)).reshape((-1, 0, 0), reverse=True)
            for part in F.split(self.project(x), 3, axis=-1)
        )
        scores = F.batch_dot(F.contrib.div_sqrt_dim(q), k, transpose_b=True)
        bias = F.repeat((mask - 1).expand_dims(1) * 1e4, 2, axis=0)
        mixed = F.batch_dot(F.softmax(F.broadcast_add(scores, bias)), v)
        mixed = mixed.reshape((-1, 2, 0, 0), reverse=True).transpose((0, 2, 1, 3))
        return self.norm(x + self.gelu(self.feed(mixed.reshape((0, 0, -1)))))


def gluon_models():
    images = [{"data": noise(2, 3, 17, 20)}, {"data": noise(1, 3, 9, 9)}]
    resnet = vision.ResNetV2(vision.BottleneckV2, [1, 1], [4, 8, 16], classes=3)
    export("resnet", resnet, images, epoch=12)
    ids, mask = np.float32([[1, 10, 4], [7, 0, 0]]), np.float32([[1, 1, 1], [1, 0, 0]])
    texts = [{"data0": ids, "data1": mask}, {"data0": ids.T, "data1": mask.T}]
    export("transformer", Transformer(), texts)
    lstm = nn.HybridSequential()
    lstm.add(rnn.LSTM(3, input_size=4, layout="NTC"))
    export("lstm", lstm, [{"data": noise(2, 5, 4)}])


def checkpoint():
    """As the Module interface saves it: with a loss, whose label inference does without."""
    x = mx.sym.BatchNorm(
        mx.sym.Convolution(mx.sym.var("data"), kernel=(2, 2), num_filter=2, name="conv"),
        name="norm",
    )
    symbol = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(x, num_hidden=3, name="fc"), name="softmax")
    shapes, _, state_shapes = symbol.infer_shape(data=(2, 1, 3, 3))
    arguments = {
        name: noise(*shape) for name, shape in zip(symbol.list_arguments(), shapes, strict=True)
    }
    states = {
        name: noise(*shape) ** 2
        for name, shape in zip(symbol.list_auxiliary_states(), state_shapes, strict=True)
    }
    feeds = {name: arguments.pop(name) for name in ("data", "softmax_label")}
    saved = [{name: mx.nd.array(x) for name, x in each.items()} for each in (arguments, states)]
    mx.model.save_checkpoint(str(DATA / "checkpoint"), 0, symbol, *saved)
    record("checkpoint", symbol, {**arguments, **states}, [feeds])


if __name__ == "__main__":
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir()
    mx.random.seed(0)
    for make in (operators, gluon_models, checkpoint):
        make()
    np.savez_compressed(DATA / "expected.npz", **recorded)
