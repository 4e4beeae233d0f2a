"""Writes edge_data/: variables, checks, NaN and bad arguments, and what TensorFlow does with them.

Each case takes a float vector `x` and an integer vector `i`. expected.json has, for each case, its
file, its output, and for each call its result, or null if TensorFlow fails. Needs tensorflow.
"""

import os

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import json
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

DATA, v1, raw = Path(__file__).with_name("edge_data"), tf.compat.v1, tf.raw_ops
NAN, INF = np.nan, np.inf
CALLS = [
    ([1, 2, 3, 4], [0, 1, 2, 3]),
    ([-1, 2, 0, 4], [2, 0, 1, 1]),
    ([NAN, 1, NAN, 3], [-1, 0, 1, 2]),
    ([2, NAN, NAN, NAN], [1, 1, 2, 4]),
    ([NAN, -INF, NAN, INF], [3, 5, 0, 0]),
    ([NAN, NAN, NAN, NAN], [0, 0, 0, 0]),
]
SPECS = [tf.TensorSpec([None], tf.float32, "x"), tf.TensorSpec([None], tf.int32, "i")]
expected = {}


def assigned(v, x, i):
    v.assign(x)
    before = v + 0
    v.assign_add(x)
    v.assign_sub([1, 1, 1, 1])
    return before * 10 + v


def assigned_in_a_call(v, x, i):
    tf.function(lambda: v.assign(x)[0])()
    return tf.function(lambda: tf.gather(v, [3, 0]))()


def assigned_in_branches(v, x, i):
    if i[0] > 0:
        v.assign(x)
    else:
        v.assign(-x)
    if i[1] > 0:
        v.assign_add(x)
    tf.switch_case(i[2], [lambda k=k: v.assign(v + k)[0] for k in (1.0, 5.0, 9.0)])
    return v + 0


def assigned_in_loops(v, x, i):
    v.assign(x)
    for k in tf.range(i[0]):
        for _ in tf.range(k + 1):
            v.assign(v * 2 + 1)
    return v + 0


def scattered(v, x, i):
    v.assign(x)
    v.scatter_add(tf.IndexedSlices(x, i))
    v.scatter_nd_sub([[1]], x[:1])
    v.scatter_update(tf.IndexedSlices(7.0, [0]))
    v[2:0:-2].assign(x[3:])
    return v + 0


def never_read(v, x, i):
    v.assign(v * 0.9 + x)
    return x * 2


def state_counter(v, x, i):
    y = v + x
    v.assign_add([1, 1, 1, 1])
    return y


def state_in_a_loop(v, x, i):
    for _ in tf.range(i[0]):
        v.assign(x)
    return v + 0


def state_of_a_check(v, x, i):
    tf.debugging.assert_less(v, 3.0)
    v.assign(x)
    return x


def state_when_training(v, x, i):
    if i[0] == 2:
        v.assign(x)
    return v + x


def asserted(v, x, i):
    tf.debugging.assert_positive(x, "x {must} be positive")
    return i + 1


def asserted_on_sizes(v, x, i):
    tf.debugging.assert_less(tf.size(x[: i[0]]), 2)
    tf.debugging.assert_equal(tf.size(x), tf.size(i))
    return i + 1


def asserted_in_a_branch_and_a_loop(v, x, i):
    if i[0] == 2:
        tf.debugging.assert_positive(x)
    for k in tf.range(i[1]):
        tf.debugging.Assert(k < 3, [k])
    return i + 1


def checked(v, x, i):
    tf.debugging.check_numerics(1 / x, "the reciprocal")
    return i + 1


def image(x):
    return tf.reshape(x, [1, 2, 2, 1])


def rows(x):
    return tf.reshape(x, [2, 2])


STATEFUL = [
    *(assigned, assigned_in_a_call, assigned_in_branches, assigned_in_loops, scattered, never_read),
    *(state_counter, state_in_a_loop, state_of_a_check, state_when_training),
    *(asserted, asserted_on_sizes, asserted_in_a_branch_and_a_loop, checked),
]
OPERATORS = {
    "ArgMax": lambda x, i: tf.argmax(x),
    "ArgMin": lambda x, i: tf.argmin(rows(x), 1),
    "MaxPool": lambda x, i: tf.nn.max_pool(image(x), [1, 2], 1, "SAME"),
    "WideArgMax": lambda x, i: tf.argmax(tf.tile(x, [9])),
    "WideMaxPool": lambda x, i: tf.nn.max_pool(image(x) * tf.ones(16), 2, 1, "VALID")[..., 3],
    "Max": lambda x, i: tf.reduce_max(rows(x), 1),
    "Maximum": lambda x, i: tf.minimum(tf.maximum(x, 0), x[::-1]),
    "Relu6": lambda x, i: tf.nn.relu6(x),
    "ClipByValue": lambda x, i: raw.ClipByValue(t=x, clip_value_min=0.0, clip_value_max=2.0),
    "Unique": lambda x, i: tf.unique(x).idx,
    "Where": lambda x, i: tf.where(x),
    "UnsortedSegmentMax": lambda x, i: tf.math.unsorted_segment_max(x, i, 4),
    "UnsortedSegmentMin": lambda x, i: tf.math.unsorted_segment_min(x, i, 4),
    "TensorScatterMax": lambda x, i: tf.tensor_scatter_nd_max(x[::-1], i[:, None], x),
    "SegmentSum": lambda x, i: tf.math.segment_sum(x, i),
    "InvertPermutation": lambda x, i: tf.math.invert_permutation(i),
    "GatherV2": lambda x, i: tf.gather(x, i),
    "GatherNd": lambda x, i: tf.gather_nd(x, i[:, None]),
    "ScatterNd": lambda x, i: tf.scatter_nd(i[:, None], x, [4]),
    "OneHot": lambda x, i: tf.one_hot(i, 3),
    "Pow": lambda x, i: 2**i,
    "FloorDiv": lambda x, i: 7 // i,
    "Range": lambda x, i: tf.range(1, i[0]),
    "RangeDown": lambda x, i: tf.range(1, 3, i[0]),
    "Tile": lambda x, i: tf.tile(x, i[:1]),
    "Fill": lambda x, i: tf.fill(i[:1], 1.0),
    "Roll": lambda x, i: tf.roll(x, i[0], 0),
    "Item": lambda x, i: x[i[3]] + x[i[0]],
    "Slice": lambda x, i: tf.slice(x, i[:1], i[1:2]),
    "Reflect": lambda x, i: tf.pad(x, [i[2:]], "REFLECT"),
    "Symmetric": lambda x, i: tf.pad(x, [i[:2]], "SYMMETRIC"),
    "TopKV2": lambda x, i: tf.math.top_k(i, i[1]).indices,
    "MatrixBandPart": lambda x, i: tf.linalg.band_part(rows(i), i[0], 0),
    "ReverseSequence": lambda x, i: tf.reverse_sequence(rows(x), i[:2], 1, 0),
    "SparseLoss": lambda x, i: tf.nn.sparse_softmax_cross_entropy_with_logits(i[:2], rows(x)),
    "CropAndResize": lambda x, i: tf.image.crop_and_resize(image(x), [[2, 2, 3, 3]], i[:1], [1, 1]),
}


def record(case, file, output, run):
    def result(x, i):
        try:
            return np.asarray(run(np.float32(x), np.int32(i))).tolist()
        except tf.errors.OpError:
            return None

    expected[case] = {"file": file, "output": output, "results": [result(*x) for x in CALLS]}


def traced(case, variable):
    return tf.function(lambda x, i: case(variable, x, i)).get_concrete_function(*SPECS)


def functions():
    module = tf.Module()
    module.all = {case.__name__: tf.Variable([1.0, 2, 1, 2], name="v") for case in STATEFUL}
    signatures = {case.__name__: traced(case, module.all[case.__name__]) for case in STATEFUL}
    tf.saved_model.save(module, str(DATA / "functions"), signatures)
    (DATA / "functions/fingerprint.pb").unlink()
    with tf.Graph().as_default(), v1.Session() as session:
        offered = v1.saved_model.load(session, ["serve"], str(DATA / "functions")).signature_def
    for name, function in signatures.items():
        [output] = offered[name].outputs.values()
        record(name, "functions", output.name, function)
    frozen = convert_variables_to_constants_v2(traced(asserted, None))
    (DATA / "lowered.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    record("asserted_and_lowered", "lowered.pb", frozen.outputs[0].name, signatures["asserted"])


def in_session(file, build):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, i = (v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in SPECS)
        outputs = build(x, i)
        session.run(v1.global_variables_initializer())
        if file.endswith(".pb"):
            (DATA / file).write_bytes(graph.as_graph_def().SerializeToString())
        else:
            builder = v1.saved_model.Builder(str(DATA / file))
            init_op = v1.variables_initializer([v1.global_variables()[-1]])
            builder.add_meta_graph_and_variables(session, ["serve"], main_op=init_op)
            builder.save()
        for case, y in outputs.items():
            record(case, file, y.name, lambda *given: session.run(y, {x: given[0], i: given[1]}))


def version_1(x, i):
    def after(effect, y):
        with tf.control_dependencies([effect]):
            return y + 0

    calls, mean, reset = (v1.get_variable(n, initializer=1.0, use_resource=False) for n in "abc")
    is_training = tf.equal(i[0], 2)
    return {
        "asserted_in_version_1": after(v1.assert_positive(x), i),
        "never_read_in_version_1": after(v1.assign_add(calls, 1), x),
        "state_when_training_in_version_1": tf.cond(
            is_training, lambda: after(v1.assign_sub(mean, x[0]), x), lambda: x - mean
        ),
        "state_of_an_init_op": x + reset,
    }


if __name__ == "__main__":
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir()
    functions()
    in_session("operators.pb", lambda x, i: {name: f(x, i) for name, f in OPERATORS.items()})
    v1.disable_control_flow_v2()
    in_session("version_1", version_1)
    lines = (
        f"{json.dumps(key)}: {json.dumps(x)}" for key, x in {"calls": CALLS, **expected}.items()
    )
    (DATA / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
