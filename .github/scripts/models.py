"""Write the sample models that the reports run on, with seeded weights.

Usage: python .github/scripts/models.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Network:
    def __init__(self, dtype):
        self.dtype = np.dtype(dtype)
        self.element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.random = np.random.default_rng(0)
        self.nodes, self.weights = [], []

    def __call__(self, operator, *inputs, **attributes):
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, value, dtype=None):
        name = f"weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype or self.dtype), name))
        return name

    def weight(self, *shape, fan_in=1):
        return self.constant(self.random.standard_normal(shape) / fan_in**0.5)

    def dense(self, x, depth, width):
        product = self("MatMul", x, self.weight(depth, width, fan_in=depth))
        return self("Add", product, self.weight(width, fan_in=100))

    def conv(self, x, depth, width, side, stride=1, group=1):
        kernel = self.weight(width, depth // group, side, side, fan_in=depth // group * side**2)
        settings = {"pads": [side // 2] * 4, "strides": [stride] * 2, "group": group}
        return self("Conv", x, kernel, self.weight(width, fan_in=100), **settings)

    def model(self, inputs, output, shape):
        inputs = [helper.make_tensor_value_info(*each) for each in inputs]
        outputs = [helper.make_tensor_value_info(output, self.element_type, shape)]
        graph = helper.make_graph(self.nodes, "sample", inputs, outputs, self.weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def encoder(dtype, layers=4, width=384, heads=6):
    """A transformer, as BERT is."""
    net = Network(dtype)

    def normalised(x):
        return net("LayerNormalization", x, net.constant(np.ones(width)), net.weight(width))

    def split(x, order):
        shape = net.constant([0, 0, heads, width // heads], np.int64)
        return net("Transpose", net("Reshape", net.dense(x, width, width), shape), perm=order)

    kept = net("Unsqueeze", "attention_mask", net.constant([1, 2], np.int64))
    fills = net.constant(0), net.constant(np.finfo(dtype).min)
    mask = net("Where", net("Cast", kept, to=TensorProto.BOOL), *fills)
    x = normalised(net("Gather", net.weight(2000, width), "input_ids"))
    for _ in range(layers):
        scores = net("MatMul", split(x, [0, 2, 1, 3]), split(x, [0, 2, 3, 1]))
        scores = net("Add", net("Mul", scores, net.constant((width // heads) ** -0.5)), mask)
        mixed = net("MatMul", net("Softmax", scores), split(x, [0, 2, 1, 3]))
        mixed = net("Transpose", mixed, perm=[0, 2, 1, 3])
        joined = net("Reshape", mixed, net.constant([0, 0, width], np.int64))
        x = normalised(net("Add", x, net.dense(joined, width, width)))
        hidden = net("Gelu", net.dense(x, width, 4 * width))
        x = normalised(net("Add", x, net.dense(hidden, 4 * width, width)))
    tokens = ["batch", "sequence"]
    inputs = [(name, TensorProto.INT64, tokens) for name in ("input_ids", "attention_mask")]
    return net.model(inputs, x, [*tokens, width])


def convnet():
    """Residual blocks, with dense and with depthwise convolutions."""
    net = Network(np.float32)
    x = net("Relu", net.conv("image", 3, 32, 7, stride=2))
    x = net("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width in (64, 128, 256):
        x = net("Relu", net.conv(x, width // 2, width, 3, stride=1 if width == 64 else 2))
        x = net("Relu", net("Add", x, net.conv(x, width, width, 3)))
        wide = net("Relu", net.conv(x, width, 4 * width, 1))
        wide = net("Relu", net.conv(wide, 4 * width, 4 * width, 3, group=4 * width))
        x = net("Add", x, net.conv(wide, 4 * width, width, 1))
    logits = net.dense(net("Flatten", net("GlobalAveragePool", x)), 256, 1000)
    return net.model(
        [("image", TensorProto.FLOAT, ["batch", 3, 224, 224])], logits, ["batch", 1000]
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(encoder(np.float32), folder / "encoder.onnx")
    onnx.save(encoder(np.float16), folder / "encoder-float16.onnx")
    onnx.save(convnet(), folder / "convnet.onnx")
