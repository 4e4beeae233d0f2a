"""Writes full-size TensorFlow models with random weights, each with inputs. Needs TensorFlow.

python benchmarks/tensorflow/make_models.py FOLDER
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

LAYERS, HEADS, WIDTH, WORDS, LENGTH = 12, 12, 768, 30522, 128
rng, v1 = np.random.default_rng(0), tf.compat.v1


def weight(*shape, mean=0.0):
    return tf.constant(rng.standard_normal(shape, np.float32) * 0.03 + mean)


def dense(x, width):
    return tf.nn.bias_add(tf.matmul(x, weight(x.shape[-1], width)), weight(width))


def layer_norm(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, weight(WIDTH), weight(WIDTH, mean=1), 1e-12)


def gelu(x):
    return x * (0.5 * (1.0 + tf.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * tf.pow(x, 3)))))


def attention(x, mask, batch):
    def heads():
        return tf.transpose(tf.reshape(dense(x, WIDTH), [batch, LENGTH, HEADS, 64]), [0, 2, 1, 3])

    scores = tf.matmul(heads(), heads(), transpose_b=True) * (1 / 8)
    scores += (1.0 - tf.expand_dims(mask, [1])) * -10000.0
    mixed = tf.transpose(tf.matmul(tf.nn.softmax(scores), heads()), [0, 2, 1, 3])
    return tf.reshape(mixed, [batch * LENGTH, WIDTH])


def bert(folder):
    """As the first BERT was written: tokens in a flat matrix, one-hot segments, spelt-out norms."""
    names = ("input_ids", "input_mask", "segment_ids")
    with tf.Graph().as_default() as graph:
        ids, mask, segments = (v1.placeholder(tf.int32, [None, LENGTH], name) for name in names)
        batch = tf.shape(ids)[0]
        shape = [batch, LENGTH, WIDTH]
        x = tf.reshape(tf.gather(weight(WORDS, WIDTH), tf.reshape(ids, [-1])), shape)
        x += tf.reshape(tf.one_hot(tf.reshape(segments, [-1]), 2) @ weight(2, WIDTH), shape)
        with tf.control_dependencies([v1.assert_less_equal(LENGTH, 512)]):
            x += tf.reshape(tf.slice(weight(512, WIDTH), [0, 0], [LENGTH, -1]), [1, LENGTH, WIDTH])
        mask = tf.cast(tf.reshape(mask, [tf.shape(mask)[0], 1, LENGTH]), tf.float32)
        mask *= tf.ones([batch, LENGTH, 1])
        x = tf.reshape(layer_norm(x), [-1, WIDTH])
        for _ in range(LAYERS):
            x = layer_norm(dense(attention(x, mask, batch), WIDTH) + x)
            x = layer_norm(dense(gelu(dense(x, 4 * WIDTH)), WIDTH) + x)
        first = tf.squeeze(tf.reshape(x, shape)[:, 0:1, :], 1)
        tf.nn.softmax(dense(tf.tanh(dense(first, WIDTH)), 2), name="probabilities")
    (folder / "bert.pb").write_bytes(graph.as_graph_def().SerializeToString())
    places = np.arange(LENGTH)[None]
    feeds = rng.integers(0, WORDS, places.shape), places < 100, places > 40
    np.savez(folder / "bert.npz", **{k: np.int32(x) for k, x in zip(names, feeds, strict=True)})


def application(folder, name):
    """Its norms learn their statistics from one batch, or the signal would fade to nothing."""
    model = getattr(keras.applications, name)(weights=None, input_shape=(224, 224, 3))
    images = rng.uniform(0, 255, (2, 224, 224, 3)).astype(np.float32)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    signature = [tf.TensorSpec([None, 224, 224, 3], name="image")]
    model.export(str(folder / name), input_signature=signature, verbose=False)
    np.savez(folder / f"{name}.npz", image=images[:1])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    bert(folder)
    for name in ("ResNet50", "MobileNetV2", "EfficientNetB0"):
        application(folder, name)
