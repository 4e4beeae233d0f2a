"""The operators of ai.onnx.ml, and TF-IDF, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.arrays import noise
from support.onnx_text import parse, read
from support.peer import check_against_onnxruntime

import planish
from planish.errors import ModelError
from planish.ir.control import HostCall

RNG = np.random.default_rng(0)
ROWS = np.float32(RNG.normal(size=(19, 3)).round(1))
HOLES = np.where(RNG.random(ROWS.shape) < 0.2, np.nan, ROWS)
WORDS = np.array([["b", "zz", "a", "b"], ["", "a", "b", "c"]], object)


def single(operator, like, outputs=1, **attributes):
    """A model of one node, whose input has any number of rows."""
    if isinstance(like, dict):
        key = TensorProto.STRING if isinstance(next(iter(like)), str) else TensorProto.INT64
        kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(1, []))
    else:
        element = helper.np_dtype_to_tensor_dtype(like.dtype)
        kind = helper.make_tensor_type_proto(element, ["n", *like.shape[1:]])
    names = [f"y{i}" for i in range(outputs)]
    domain = "" if operator == "TfIdfVectorizer" else "ai.onnx.ml"
    graph = helper.make_graph(
        [helper.make_node(operator, ["x"], names, domain=domain, **attributes)],
        "g",
        [helper.make_value_info("x", kind)],
        [*map(helper.make_empty_tensor_value_info, names)],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def check(operator, x, outputs=1, **attributes):
    model = single(operator, x, outputs, **attributes)
    check_against_onnxruntime(model, {"x": x}, tolerance=1e-4)


def numbers(count):
    return noise(count).tolist()


@pytest.mark.parametrize(
    ("operator", "x", "attributes"),
    [
        ("Scaler", ROWS, {"offset": numbers(3), "scale": [2.0, 3.0, 4.0]}),
        ("Normalizer", np.float32([[0, 0], [3, -4]]), {"norm": "L2"}),
        ("Normalizer", ROWS, {"norm": "MAX"}),
        ("Imputer", HOLES, {"imputed_value_floats": numbers(3), "replaced_value_float": np.nan}),
        ("FeatureVectorizer", ROWS, {"inputdimensions": [5]}),
        ("OneHotEncoder", WORDS, {"cats_strings": ["c", "a", "b"]}),
        ("OneHotEncoder", ROWS * 2, {"cats_int64s": [2, -1, 0]}),
        ("CategoryMapper", WORDS, {"cats_strings": ["c", "a"], "cats_int64s": [7, 8]}),
        (
            "LabelEncoder",
            np.arange(-5, 60),
            {"keys_int64s": range(50, 0, -3), "values_strings": [*"abcdefghijklmnopq"]},
        ),
        ("ZipMap", ROWS, {"classlabels_strings": ["c", "a", "b"]}),
        ("DictVectorizer", {"c": 2.0, "a": 3.0}, {"string_vocabulary": ["c", "b", "a"]}),
        ("CastMap", {3: 2.0, 1: 3.0}, {"map_form": "SPARSE", "max_map": 5}),
        ("CastMap", {3: 2.0, 1: 3.0}, {"cast_to": "TO_INT64"}),
        ("LinearRegressor", ROWS, {"coefficients": numbers(6), "targets": 2}),
    ],
)
def test_operators_of_one_result(operator, x, attributes):
    check(operator, x, **attributes)


@pytest.mark.parametrize("keys", [[-(2**63), 2 - 2**63], [2**63 - 1], [-(2**63), 5, 2**63 - 1]])
def test_keys_at_the_ends_of_the_range(keys):
    x = np.int64([-(2**63), 1 - 2**63, 2 - 2**63, 0, 5, 2**63 - 2, 2**63 - 1])
    check("LabelEncoder", x, keys_int64s=keys, values_int64s=range(len(keys)))


def test_a_nan_key_matches_and_the_last_of_equal_keys_wins():
    x = np.float32([np.nan, 1, np.inf, -0.0])
    model = single("LabelEncoder", x, keys_floats=[1, np.nan, 0.0, 1], values_int64s=[5, 6, 7, 8])
    assert planish.compile(model).run({"x": x})["y0"].tolist() == [6, 8, -1, 7]


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams_of_strings(mode):
    pool = {"pool_strings": [*"ab", *"abba", *"bab"], "ngram_counts": [0, 2, 6]}
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    x = np.array([[*"babab?ab"], [*"a??b??a?"]], object)
    places = {"ngram_indexes": [4, 0, 1, 3, 2], "weights": numbers(5)}
    check("TfIdfVectorizer", x, mode=mode, **pool, **lengths, **places)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_linear_classifier(transform):
    model = {
        "coefficients": numbers(12),
        "intercepts": numbers(4),
        "classlabels_strings": [*"wxyz"],
    }
    check("LinearClassifier", ROWS, 2, post_transform=transform, **model)


def test_probit():
    rows = np.float32([[0.1], [0.35], [0.93]])
    check("LinearRegressor", rows, coefficients=[1.0], post_transform="PROBIT")


@pytest.mark.parametrize(
    ("kernel", "classes", "platt"),
    [("RBF", 2, False), ("POLY", 3, False), ("SIGMOID", 2, True), ("LINEAR", 4, True)],
)
def test_support_vector_machines(kernel, classes, platt):
    vectors, pairs = 2 * classes, classes * (classes - 1) // 2
    shared = {"kernel_type": kernel, "kernel_params": [0.5, 0.25, 3.0]}
    shared["support_vectors"] = numbers(3 * vectors)
    check(
        "SVMRegressor", ROWS, n_supports=vectors, coefficients=numbers(vectors), rho=[0.5], **shared
    )
    shared |= {"prob_a": numbers(pairs), "prob_b": [0.1] * pairs} if platt else {}
    shared |= {"vectors_per_class": [2] * classes, "classlabels_ints": range(5, 5 + classes)}
    coefficients = numbers(vectors * (classes - 1))
    check("SVMClassifier", ROWS, 2, coefficients=coefficients, rho=numbers(pairs), **shared)


def forest(voted, targets, least=-1):
    """A lone leaf, and two combs of 12 forks: node 2k forks, and its odd child is a leaf."""
    rng, modes = np.random.default_rng(1), ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
    nodes = [(tree, node) for tree, size in enumerate([1, 25, 25]) for node in range(size)]
    leaves = [(tree, node) for tree, node in nodes if node % 2 or node == 24 or tree == 0]
    votes = [(*leaf, target) for leaf in leaves for target in range(targets)]
    return {
        "nodes_treeids": [tree for tree, _ in nodes],
        "nodes_nodeids": [node for _, node in nodes],
        "nodes_modes": [
            "LEAF" if each in leaves else f"BRANCH_{modes[sum(each) // 2 % 6]}" for each in nodes
        ],
        "nodes_featureids": rng.integers(0, 3, len(nodes)),
        "nodes_values": rng.choice(ROWS.ravel(), len(nodes)),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, len(nodes)),
        "nodes_truenodeids": [node + 2 for _, node in nodes],
        "nodes_falsenodeids": [node + 1 for _, node in nodes],
        f"{voted}_treeids": [vote[0] for vote in votes],
        f"{voted}_nodeids": [vote[1] for vote in votes],
        f"{voted}_ids": [vote[2] for vote in votes],
        f"{voted}_weights": rng.uniform(least, 0.33, len(votes)),
    }


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_tree_regressor(aggregate):
    settings = {"n_targets": 2, "aggregate_function": aggregate, "base_values": [1.0, 2.0]}
    check("TreeEnsembleRegressor", HOLES, **settings, **forest("target", 2))


@pytest.mark.parametrize(
    ("classes", "targets", "least", "transform"),
    [(3, 3, -1, "SOFTMAX"), (2, 1, 0, "NONE"), (2, 1, -0.3, "LOGISTIC")],
)
def test_tree_classifier(classes, targets, least, transform):
    settings = {"classlabels_int64s": range(classes), "post_transform": transform}
    check("TreeEnsembleClassifier", HOLES, 2, **settings, **forest("class", targets, least))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0] * 51}, "has a cycle"),
        ({"nodes_truenodeids": [99] * 51}, "does not exist"),
        ({"nodes_featureids": [3] * 51}, "use features 3 to 3, of 3"),
        ({"target_ids": [1] * 27}, "target that does not exist"),
    ],
)
def test_malformed_trees(change, message):
    model = single("TreeEnsembleRegressor", ROWS, n_targets=1, **forest("target", 1) | change)
    with pytest.raises(ModelError, match=message):
        planish.compile(model)


def test_the_columns_of_a_table_of_strings_share_one_host_call():
    model = parse(
        """g (string[n, 2] x, string[n, 1] z) => (float[n, 2] a, int64[n] b, string[n] c) {
        all = Concat<axis = 1>(x, z)
        first = Gather<axis = 1>(all, zero) c = Gather<axis = 1>(all, two)
        a = ai.onnx.ml.OneHotEncoder<cats_strings = ["q", "p"]>(first)
        b = ai.onnx.ml.LabelEncoder<keys_strings = ["r", "p"], values_int64s = [7, 8]>(c)
    }""",
        zero=np.int64(0),
        two=np.int64(2),
    )
    x = np.array([["p", "", "q"], ["r", "p", "r"], ["s", "q", "p"]], object)
    check_against_onnxruntime(model, {"x": x[:, :2], "z": x[:, 2:]})
    nodes = read(model, ["a", "b"]).build(None)[0].nodes
    calls = [node.function for node in nodes if isinstance(node, HostCall)]
    assert calls == ["flatten_strings", "find"]
