"""Writes data/, and what TensorFlow computes from it. Needs tensorflow and tf_keras.

An .npz holds arrays under "case|call|in|name" and "case|call|out|name".
"""

import os

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import inspect
import shutil
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from operator_cases import CALLS, CASES, noise
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

DATA, v1 = Path(__file__).with_name("data"), tf.compat.v1
recorded = {}


def record(case, call, feeds, results):
    for side, arrays in (("in", feeds), ("out", results)):
        recorded.update({f"{case}|{call}|{side}|{k}": np.asarray(x) for k, x in arrays.items()})


def plain_session():
    config = v1.ConfigProto()
    config.graph_options.place_pruned_graph = True
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return v1.Session(config=config)


def operators():
    with tf.Graph().as_default() as graph, plain_session() as session:
        v1.enable_control_flow_v2()
        placeholders = {}
        for name, first in CALLS[0].items():
            pairs = zip(first.shape, CALLS[1][name].shape, strict=True)
            shape = [a if a == b else None for a, b in pairs]
            placeholders[name] = v1.placeholder(first.dtype, shape, name)
        fetches = {}
        for case in CASES:
            with tf.name_scope(case.__name__):
                results = case(*map(placeholders.get, inspect.signature(case).parameters))
                fetches[case] = {
                    tf.identity(getattr(x, "tensor", x), f"y{k}").op.name: getattr(
                        x, "reference", x
                    )
                    for k, x in enumerate(results)
                }
        (DATA / "operators.pb").write_bytes(graph.as_graph_def().SerializeToString())
        for case, wanted in fetches.items():
            for call, given in enumerate(CALLS):
                feeds = {name: given[name] for name in inspect.signature(case).parameters}
                results = session.run(wanted, {f"{name}:0": x for name, x in feeds.items()})
                record(f"operators.pb/{case.__name__}", call, feeds, results)


def version_1():
    """A graph with a saver and an optimiser: as a SavedModel, frozen, and not frozen."""
    with tf.Graph().as_default() as graph, plain_session() as session:
        ids = v1.placeholder(tf.int32, [None, 3], "ids")
        scale = v1.placeholder_with_default(2.0, [], "scale")
        table = v1.get_variable("table", initializer=noise(5, 4), use_resource=True)
        weight = v1.get_variable("weight", initializer=noise(12, 3), use_resource=False)
        features = tf.reshape(tf.gather(table, ids), [-1, 12])
        logits = tf.multiply(features @ weight, scale, "logits")
        best = tf.math.top_k(logits, 2, name="best")
        train = v1.train.AdamOptimizer(0.1).minimize(tf.reduce_sum(logits**2))
        feeds = {"ids": np.int32([[0, 4, 2], [1, 1, 3]])}
        session.run(v1.global_variables_initializer())
        session.run(train, {ids: feeds["ids"]})
        outputs = {"scores": logits, "classes": best.indices}
        v1.saved_model.simple_save(session, str(DATA / "version_1"), {"tokens": ids}, outputs)
        results = session.run(dict(sorted(outputs.items())), {ids: feeds["ids"]})
        record("version_1", 0, {"tokens": feeds["ids"]}, results)
        whole = graph.as_graph_def()
        (DATA / "not_frozen.pb").write_bytes(whole.SerializeToString())
        frozen = v1.graph_util.convert_variables_to_constants(session, whole, ["best"])
        (DATA / "frozen.pb").write_bytes(frozen.SerializeToString())
        for call, given in enumerate([feeds, {**feeds, "scale": np.float32(-1)}]):
            fed = {f"{name}:0": x for name, x in given.items()}
            record("frozen.pb", call, given, session.run({"best": best[0], "best:1": best[1]}, fed))


def old_branches():
    """Switch and Merge, as TensorFlow 1 writes a branch and as freezing lowers an If."""
    v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph, plain_session() as session:
        x = v1.placeholder(tf.float32, [None], "x")
        training = v1.placeholder_with_default(False, [], "training")
        negated = v1.placeholder(tf.bool, [], "negated")
        y = tf.cond(training, lambda: tf.nn.dropout(x, 1e-9) * 3, lambda: x)
        y = tf.cond(negated, lambda: tf.cond(tf.size(x) > 2, lambda: -y, lambda: y), lambda: 1.0)
        tf.identity(y, "y")
        (DATA / "switches.pb").write_bytes(graph.as_graph_def().SerializeToString())
        for call, (size, *flags) in enumerate([(3, True), (2, True, True), (3, False)]):
            feeds = {"x": noise(size)} | dict(zip(("negated", "training"), flags, strict=False))
            results = session.run({"y": y}, {f"{name}:0": x for name, x in feeds.items()})
            record("switches.pb/y", call, feeds, results)
    v1.enable_control_flow_v2()

    @tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([], tf.bool)])
    def choose(x, flag):
        return tf.cond(flag, lambda: x * 2, lambda: tf.ones([2])), tf.while_loop(
            lambda y: y[0] < 9, lambda y: [y + 1], [x]
        )

    frozen = convert_variables_to_constants_v2(choose.get_concrete_function())
    (DATA / "lowered.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    for call, flag in enumerate([True, False]):
        feeds = {"x": noise(3), "flag": np.bool_(flag)}
        record("lowered.pb/cond", call, feeds, {"Identity": choose(**feeds)[0]})


def record_signature(name, *calls):
    serve = (loaded := tf.saved_model.load(DATA / name)).signatures["serving_default"]
    for call, feeds in enumerate(calls):
        record(name, call, feeds, dict(sorted(serve(**feeds).items())))
    return loaded


def randomised(model):
    model.set_weights(
        [
            np.abs(noise(*w.shape)) / 2 - 0.2 * (w.ndim > 1) if w.dtype.kind == "f" else w
            for w in model.get_weights()
        ]
    )
    return model


def image_model(library):
    layers = library.layers
    image = library.Input((None, None, 3), name="image")
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, 2, "same", activation="swish")(image))
    x = layers.ReLU(6)(layers.SeparableConv2D(4, 3, padding="same")(x)) + x
    x = layers.Conv2DTranspose(2, 3, 2, "same")(layers.UpSampling2D()(layers.Dropout(0.5)(x)))
    pooled = layers.LayerNormalization()(layers.Dense(5)(layers.GlobalAveragePooling2D()(x)))
    return randomised(library.Model(image, {"z": layers.Softmax()(pooled), "map": x}))


def text_model(library):
    layers = library.layers
    ids = library.Input((None,), dtype="int32", name="ids")
    x = layers.Embedding(9, 4, mask_zero=True)(ids)
    x = layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    x = layers.LSTM(3, return_sequences=True)(x)
    return randomised(library.Model(ids, {"state": layers.GRU(2, go_backwards=True)(x)}))


def keras_models():
    images = [{"image": noise(2, 7, 6, 3)}, {"image": noise(1, 4, 4, 3)}]
    texts = [{"ids": np.int32([[3, 1, 8, 0], [2, 2, 0, 0]])}, {"ids": np.int32([[5, 6]])}]
    for name, build, calls in (("image", image_model, images), ("text", text_model, texts)):
        build(keras).export(str(DATA / f"keras_3_{name}"), verbose=False)
        record_signature(f"keras_3_{name}", *calls)
        build(tf_keras).export(str(DATA / f"keras_2_{name}"))
        record_signature(f"keras_2_{name}", *calls)
    model = image_model(keras)
    traced = tf.function(lambda image: model(image)["z"]).get_concrete_function(
        tf.TensorSpec([None, 7, 6, 3])
    )
    frozen = convert_variables_to_constants_v2(traced)
    (DATA / "keras_frozen.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    record("keras_frozen.pb", 0, images[0], {"Identity": traced(images[0]["image"])})


def refused():
    class Counter(tf.Module):
        def __init__(self):
            self.total = tf.Variable(0.0)

        @tf.function(input_signature=[tf.TensorSpec([])])
        def add(self, x):
            self.total.assign_add(x)
            return self.total + 0

    counter = Counter()
    tf.saved_model.save(counter, str(DATA / "counter"), counter.add)
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [1, 4, 4, 4], "x")
        tf.math.lgamma(tf.function(tf.math.digamma)(x), "gammas")
        tf.nn.max_pool(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID", name="across_channels")
        tf.cast(x, tf.complex64, "complex")
        tf.gather(x, v1.placeholder(tf.int32, [], "at"), name="gathered")
    (DATA / "refused.pb").write_bytes(graph.as_graph_def().SerializeToString())


if __name__ == "__main__":
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir()
    for make in (operators, version_1, old_branches, keras_models, refused):
        make()
    np.savez_compressed(DATA / "expected.npz", **recorded)
    for unread in DATA.glob("*/fingerprint.pb"):
        unread.unlink()
