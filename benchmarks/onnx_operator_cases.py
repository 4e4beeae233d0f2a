"""A case of realistic size for each ONNX operator, for onnx_operators.py."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto
from onnx.parser import parse_graph

RNG = np.random.default_rng(0)
i32, i64, f32, u8 = np.int32, np.int64, np.float32, np.uint8


@dataclass
class Case:
    """The first `data` inputs are always fed. The others are parameters, or None if left out."""

    operator: str
    inputs: tuple
    attributes: dict
    data: int
    outputs: int
    label: str


def case(name, *inputs, data=1, outputs=1, **attributes):
    return Case(name.split()[0], inputs, attributes, data, outputs, name.rpartition(".")[2])


def normal(*shape):
    return RNG.standard_normal(shape, f32)


def uniform(*shape):
    return RNG.uniform(0.1, 0.9, shape).astype(f32)


def integers(high, *shape, dtype=i64):
    return RNG.integers(0, high, shape).astype(dtype)


def elementwise(n):
    x, y, share = normal(n * 256, 1024), normal(n * 256, 1024), uniform(n * 256, 1024)
    ids = integers(1000, n * 256, 1024, dtype=i32)
    unary = """Abs Neg Ceil Floor Round Sign Erf Exp Sin Cos Tan Atan Sinh Cosh Tanh Asinh IsNaN
        Relu LeakyRelu ThresholdedRelu Elu Selu Celu Sigmoid HardSigmoid HardSwish Softplus Softsign
        IsInf Mish Swish Gelu Shrink Identity Dropout RandomUniformLike RandomNormalLike"""
    yield from (case(name, x) for name in unary.split())
    for name in ("Sqrt", "Log", "Reciprocal", "Asin", "Acos", "Atanh", "Bernoulli"):
        yield case(name, share)
    yield case("Acosh", share + 1)
    binary = "Add Sub Mul Div Equal Less LessOrEqual Greater GreaterOrEqual Min Max Sum Mean"
    yield from (case(name, x, y, data=2) for name in binary.split())
    yield from (case(name, x > 0, y > 0, data=2) for name in ("And", "Or", "Xor"))
    yield from (
        case(f"Bitwise{name}", ids, ids[::-1].copy(), data=2) for name in ("And", "Or", "Xor")
    )
    yield case("Not", x > 0)
    yield case("BitwiseNot", ids)
    yield case("BitShift", ids.astype(np.uint32), np.uint32(3), direction="LEFT")
    yield case("Pow", share, f32(1.5))
    yield case("Pow square", x, f32(2))
    yield case("Pow of integers", ids, i32(2))
    yield case("Div of integers", ids, i32(7))
    yield case("Mod", ids, i32(7))
    yield case("Mod of floats", x, f32(0.3), fmod=1)
    yield case("Clip", x, f32(-1), f32(1))
    yield case("PRelu", x, uniform(1024))
    yield case("Where", x > 0, x, y, data=3)
    yield case("Cast", x, to=TensorProto.FLOAT16)
    yield case("Cast to int64", x, to=TensorProto.INT64)
    yield case("Exp of doubles", np.float64(x))
    yield case("Add of bytes", ids.astype(u8), ids.astype(u8), data=2)


def reductions(n):
    x, image = normal(n * 256, 1024), normal(n, 64, 56, 56)
    for kind in "Sum Prod Min Max Mean SumSquare L1 L2 LogSum LogSumExp".split():  # noqa: SIM905
        yield case(f"Reduce{kind}", 1 + x / 64, i64([1]))
    yield case("ReduceSum of columns", x, i64([0]))
    yield case("ReduceMax of triples", normal(n * 65536, 3), i64([1]))
    yield from (case(name, x, axis=1) for name in ("ArgMax", "ArgMin", "Softmax", "LogSoftmax"))
    yield case("ArgMax of channels", image, axis=1)
    yield case("Softmax of pairs", normal(n * 65536, 2))
    yield case("Hardmax", x)
    yield case("CumSum", x, i64(1))
    yield case("CumSum of columns", x, i64(0))
    yield case("LayerNormalization", x, normal(1024), normal(1024))
    yield case("CumProd", 1 + x / 64, i64(1))
    yield case("RMSNormalization", x, normal(1024))
    yield case("LpNormalization", x)
    yield case("InstanceNormalization", image, normal(64), normal(64))
    yield case("GroupNormalization", image, normal(64), normal(64), num_groups=8)
    yield case("BatchNormalization", image, *(uniform(64) for _ in range(4)))
    yield case("MeanVarianceNormalization", image)
    yield case("LRN", image, size=5)
    labels = integers(1024, n * 256)
    yield case("SoftmaxCrossEntropyLoss", x, labels, data=2)
    yield case("NegativeLogLikelihoodLoss", x, labels, data=2)


def movement(n):
    x, image, rows = normal(n * 256, 1024), normal(n, 64, 56, 56), integers(256, n * 256)
    yield case("Transpose", x)
    yield case("Transpose to channels last", image, perm=[0, 2, 3, 1])
    yield case("Reshape", x, i64([-1, 32, 32]))
    yield case("Flatten", image)
    yield case("Squeeze", x[:, None], i64([1]))
    yield case("Unsqueeze", x, i64([1]))
    yield case("Expand", x[:, :1].copy(), i64([1, 1024]))
    yield case("Tile", x[:, :100].copy(), i64([1, 10]))
    yield case("Concat", x, x, x, data=3, axis=1)
    yield case("Concat of 16", *[x[:, :50].copy()] * 16, data=16, axis=1)
    yield case("Concat of channels", *[image[:, :8].copy()] * 12, data=12, axis=1)
    yield case("Split", x, i64([1000, 24]), axis=1, outputs=2)
    yield case("Slice", x, i64([3]), i64([1000]), i64([1]), i64([2]))
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield case(f"Pad {mode}", image, i64([0, 0, 2, 2] * 2), mode=mode)
    yield case("CenterCropPad", image, i64([48, 64]), axes=[2, 3])
    yield case("Trilu", normal(n, 512, 512), i64(1))
    yield from (case(name, image, blocksize=2) for name in ("DepthToSpace", "SpaceToDepth"))
    yield case("Gather", x, rows, data=2)
    yield case("Gather of columns", x, integers(1024, 512), axis=1)
    yield case("GatherElements", x, integers(1024, n * 256, 512), data=2, axis=1)
    yield case("GatherND", x, rows[:, None], data=2)
    places, few = integers(1024, n * 256, 64), normal(n * 256, 64)
    yield case("ScatterElements", x, places, few, data=3, axis=1, reduction="add")
    yield case("ScatterND", x, rows[:, None], x, data=3, reduction="add")
    yield case("ReverseSequence", normal(64, n * 16, 256), integers(64, n * 16) + 1, data=2)
    yield case("OneHot", rows, i64(1024), f32([0, 1]))
    yield case("EyeLike", x)
    yield case("ConstantOfShape", i64([n * 256, 1024]))
    yield case("Range", i64(0), i64(n << 17), i64(1), data=3)
    yield case("SplitToSequence", x)
    yield case("SequenceConstruct", x, x, data=2)
    yield case("com.microsoft.UnfoldTensor", x, size=8, step=4)


def selection(n):
    x = normal(n * 64, 1024)
    yield case("TopK", normal(n * 4, 50257), i64([50]), outputs=2)
    yield case("TopK of all", x, i64([1024]), outputs=2)
    yield case("TopK of experts", normal(n * 2048, 64), i64([4]), outputs=2)
    yield case("NonZero", x > 1)
    yield case("Compress", x.ravel(), x.ravel() > 1, data=2)
    yield case("Unique", integers(30000, n * 20000), outputs=4)
    yield case("Unique of rows", integers(2, n * 2000, 24), axis=0)
    yield case("Multinomial", normal(n * 4, 32000), sample_size=64)
    corners = uniform(1, n * 2000, 2) * 600
    boxes, scores = np.concatenate([corners, corners + 60], 2), uniform(1, 20, n * 2000) ** 8
    limits = i64([100]), f32([0.5]), f32([0.2])
    yield case("NonMaxSuppression", boxes, scores, *limits, data=2)


def images(n):
    image, photo = normal(n, 64, 56, 56), normal(n, 3, 224, 224)
    yield case("Conv", image, normal(64, 64, 3, 3), pads=[1] * 4)
    yield case("Conv depthwise", image, normal(64, 1, 3, 3), group=64, pads=[1] * 4)
    yield case("Conv in 3-D", normal(n, 16, 16, 28, 28), normal(16, 16, 3, 3, 3))
    yield case("Conv in 1-D", normal(n, 1, 48000), normal(1, 1, 101))
    yield case("ConvTranspose", image, normal(64, 32, 4, 4), strides=[2, 2], pads=[1] * 4)
    offsets = normal(n, 18, 54, 54)
    yield case("DeformConv", image, normal(64, 64, 3, 3), offsets)
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    yield from (case(name, image, **window) for name in ("MaxPool", "AveragePool", "LpPool"))
    yield case("MaxPool with indices", image, outputs=2, **window)
    yield case("MaxPool of 13", image, kernel_shape=[13, 13], pads=[6] * 4)
    yield from (case(f"Global{kind}Pool", image) for kind in ("Average", "Max", "Lp"))
    places = np.arange(image.size).reshape(image.shape) * 4
    yield case("MaxUnpool", image, places, data=2, kernel_shape=[2, 2], strides=[2, 2])
    for mode in ("nearest", "linear", "cubic"):
        yield case(f"Resize {mode}", photo, None, f32([1, 1, 2, 2]), mode=mode)
    yield case("Resize smoothly", photo, None, f32([1, 1, 0.3, 0.3]), mode="linear", antialias=1)
    yield case("GridSample", image, uniform(n, 56, 56, 2), data=2)
    yield case("AffineGrid", normal(n, 2, 3), i64([n, 3, 224, 224]), data=2)
    yield case("Col2Im", normal(n, 32 * 9, 54 * 54), i64([56, 56]), i64([3, 3]))
    corners = uniform(n * 100, 2) * 40
    regions, items = np.hstack([corners, corners + uniform(n * 100, 2) * 20]), i64([0] * n * 100)
    bins = {"output_height": 7, "output_width": 7, "data": 3}
    yield case("RoiAlign", image[:1], regions, items, sampling_ratio=2, **bins)
    yield case("RoiAlign adaptive", image[:1], regions, items, **bins)
    rois = np.hstack([f32(items[:, None]), regions])
    yield case("MaxRoiPool", image[:1], rois, data=2, pooled_shape=[7, 7])


def algebra(n):
    x, weight, heads = normal(n * 64, 768), normal(768, 768), normal(n, 12, 128, 64)
    yield case("MatMul", x, weight)
    yield case("MatMul of 4 x 4", normal(n * 8192, 4, 4), normal(n * 8192, 4, 4), data=2)
    yield case("MatMul of a vector", normal(n * 1024, 768), normal(768))
    yield case("Gemm", x, weight, normal(768), transB=1)
    yield case("Einsum", heads, heads, data=2, equation="bhqd,bhkd->bhqk")
    yield case("Det", normal(n * 1024, 4, 4))
    yield case("Det of 128", normal(n, 128, 128) / 8)
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        weights = (normal(1, gates * 128, 128) / 16 for _ in range(2))
        yield case(name, normal(n * 50, 4, 128), *weights, hidden_size=128)
    yield case("DFT", normal(n * 16, 1024, 1), onesided=1)
    yield case("DFT long", normal(1, n * 10000, 1), onesided=1)
    yield case("STFT", normal(1, n * 16000, 1), i64(160), f32(np.hanning(400)))
    yield from (case(f"{kind}Window", i64(n * 4096)) for kind in ("Hann", "Hamming", "Blackman"))
    yield case("MelWeightMatrix", i64(80), i64(n * 512), i64(16000), f32(0), f32(8000), data=2)


def quantized(n):
    x, codes = normal(n * 256, 1024), integers(256, n * 256, 1024, dtype=u8)
    scale, weight = (f32(0.02), u8(128)), integers(64, 1024, 256, dtype=np.int8)
    yield case("QuantizeLinear", x, *scale)
    yield case("DequantizeLinear", codes, *scale)
    yield case("DynamicQuantizeLinear", x, outputs=3)
    yield case("MatMulInteger", codes, weight, u8(128))
    yield case("QLinearMatMul", codes, *scale, weight, f32(0.01), np.int8(0), *scale)
    image, filters = integers(256, n, 64, 28, 28, dtype=u8), integers(64, 64, 64, 3, 3, dtype=u8)
    yield case("ConvInteger", image, filters)
    yield case("QLinearConv", image, *scale, filters, *scale, *scale)
    ms, fine, coded = "com.microsoft.", (f32(0.01), np.int8(0)), (codes, *scale)
    yield from (case(ms + f"QLinear{name}", *coded, *coded, *scale) for name in ("Add", "Mul"))
    for name in ("LeakyRelu", "Sigmoid"):
        yield case(ms + f"QLinear{name}", *coded, *scale)
    yield case(ms + "QLinearSoftmax", *coded, f32(1 / 256), u8(0), opset=13)
    yield case(ms + "QLinearWhere", codes > 99, *coded, *coded, *scale)
    yield case(ms + "QLinearConcat", *scale, *coded, codes, f32(0.03), u8(9), data=0, axis=1)
    yield case(ms + "QLinearAveragePool", image, *scale, *scale, kernel_shape=[3, 3])
    yield case(ms + "QLinearGlobalAveragePool", image, *scale, *scale)
    yield case(ms + "QGemm", *coded, weight, *fine)
    yield case(ms + "DynamicQuantizeMatMul", x, weight, *fine)
    yield case(ms + "MatMulIntegerToFloat", codes, weight, f32(0.02), f32(0.01), u8(128))
    table, rows = integers(256, 4096, 512, dtype=u8), integers(4096, n * 256)
    yield case(ms + "GatherBlockQuantized", table, rows, uniform(4096, 8), data=0, block_size=128)
    blocks = {"K": 1024, "N": 256, "block_size": 64, "quant_type": 1}
    packed = integers(256, 1024 * 128, dtype=u8), uniform(4096)
    yield case(ms + "MatMulBnb4", x[: n * 4], *packed, **blocks)


def tables(n):
    x, ids = normal(n * 1000, 32), integers(1000, n * 10000)
    words = np.array([f"word {i}" for i in ids], object)
    known, numbers = [f"word {i}" for i in range(1000)], [*range(1000)]
    ml = "ai.onnx.ml."
    yield case(ml + "Scaler", x, offset=[1.0] * 32, scale=[2.0] * 32)
    yield case(ml + "Normalizer", x, norm="L2")
    yield case(ml + "Binarizer", x)
    yield case(ml + "Imputer", x, imputed_value_floats=[1.0], replaced_value_float=0.0)
    yield case(ml + "ArrayFeatureExtractor", x, i64([1, 5, 7]))
    yield case(ml + "LabelEncoder", ids, keys_int64s=numbers, values_int64s=numbers)
    yield case(ml + "LabelEncoder of strings", words, keys_strings=known, values_int64s=numbers)
    yield case(ml + "CategoryMapper", ids, cats_strings=known, cats_int64s=numbers)
    yield case(ml + "OneHotEncoder", ids[:, None], cats_int64s=numbers[:50])
    yield case(ml + "LinearRegressor", x, coefficients=normal(32).tolist(), intercepts=[1.0])
    yield case(ml + "ZipMap", x, classlabels_int64s=numbers[:32])
    vectors = {"support_vectors": normal(200 * 32).tolist(), "coefficients": normal(200).tolist()}
    rbf = {"kernel_type": "RBF", "kernel_params": [0.1, 0.0, 3.0], "rho": [0.0]}
    yield case(ml + "SVMRegressor", x, n_supports=200, **vectors, **rbf)
    grams = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
    pool = {"pool_int64s": numbers, "ngram_indexes": numbers, "mode": "TF"}
    yield case("TfIdfVectorizer", ids.reshape(-1, 100), **grams, **pool)
    yield case("StringConcat", words, words, data=2)
    yield case("StringSplit", words, outputs=2)
    yield case("StringNormalizer", words, case_change_action="UPPER", locale="C")
    yield case("RegexFullMatch", words, pattern=r"\w+ \d\d")
    yield case("Equal of strings", words, np.array("word 7", object))
    yield case("Cast of strings", np.array([*map(str, x.flat)], object), to=TensorProto.FLOAT)
    yield case("Cast to strings", ids, to=TensorProto.STRING)
    yield case(ml + "FeatureVectorizer", x, x, data=2, inputdimensions=[32, 32])
    yield case("com.microsoft.MurmurHash3", i32(ids))
    yield case("com.microsoft.MurmurHash3 of strings", words)
    tokens = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
    yield case("com.microsoft.Tokenizer", words, tokenexp="[a-z0-9]+", **tokens)
    yield case("com.microsoft.Tokenizer by separators", words, separators=[" ", ","], **tokens)
    yield case("com.microsoft.CDist", x, normal(500, 32))


def transformers(n):
    x, heads, ms = normal(n, 256, 768), normal(n, 12, 256, 64), "com.microsoft."
    bias, angles, places = normal(768), normal(256, 32), integers(256, n, 256)
    yield case("Attention", heads, heads, heads, data=3, is_causal=1)
    yield case("RotaryEmbedding", heads, angles, angles, places)
    yield case("TensorScatter", heads, heads[:, :, :1].copy(), places[:, 0].copy(), data=3)
    yield from (case(ms + name, x, bias) for name in ("BiasGelu", "FastGelu"))
    yield case(ms + "QuickGelu", x)
    yield case(ms + "SkipLayerNormalization", x, x, bias, bias, data=2)
    yield case(ms + "SkipSimplifiedLayerNormalization", x, x, bias, data=2)
    yield case(ms + "MultiHeadAttention", x, x, x, data=3, num_heads=12)
    weights = normal(768, 2304) / 32, normal(2304)
    yield case(ms + "Attention with projections", x, *weights, num_heads=12)
    keys, past = x[:, :1, :256].copy(), normal(n, 4, 2048, 64)
    step = x[:, :1].copy(), keys, keys, past, past, i32([2048] * n), i32(2049)
    groups = {"num_heads": 12, "kv_num_heads": 4, "outputs": 3}
    yield case(ms + "GroupQueryAttention", *step, data=7, **groups)
    embeddings = normal(256, 768), normal(256, 768), None, bias, bias
    yield case(ms + "EmbedLayerNormalization", i32(places), None, *embeddings, outputs=2)
    yield case(ms + "FusedMatMul", heads, heads, data=2, transB=1, alpha=0.125)
    codes, scales = integers(256, 2048, 24, 16, dtype=u8), uniform(2048 * 24)
    packing = {"K": 768, "N": 2048, "bits": 4, "block_size": 32}
    yield case(ms + "MatMulNBits", normal(n * 4, 768), codes, scales, **packing)
    experts = normal(8, 512, 768) / 32, None, normal(8, 768, 512) / 32
    tokens = normal(n * 32, 768), normal(n * 32, 8)
    yield case(ms + "MoE", *tokens, *experts, data=2, k=2, activation_type="relu")
    yield case(ms + "Inverse", normal(n * 8, 64, 64) + 16 * np.eye(64, dtype=f32))


def control(n):
    add = "{ t = Add(s, x) y = Tanh(t) }"
    body = parse_graph(f"g (float[256] s, float[256] x) => (float[256] t, float[256] y) {add}")
    rows = normal(256), normal(n * 200, 256)
    yield case("Scan", *rows, data=2, outputs=2, body=body, num_scan_inputs=1)
    head = "g (int64 i, bool c, float[256] s) => (bool d, float[256] t)"
    for label, flag in (("Loop", "Identity(c)"), ("Loop that may stop", "LessOrEqual(i, i2)")):
        body = parse_graph(f"{head} {{ i2 = Add(i, i) j = Exp(s) t = Sin(j) d = {flag} }}")
        yield case(label, i64(n * 200), np.True_, normal(256), data=3, body=body)


def layouts(n):
    """Short, long and middle axes, and types other than float32."""
    points, cube, photo = normal(n * 65536, 3), normal(n * 64, 128, 32), normal(n, 256, 256, 3)
    x, long, ids = normal(n * 256, 1024), normal(n * 262144), integers(1000, n * 256, 1024)
    pixels = integers(256, n, 512, 512, 3, dtype=u8)
    planes = pixels.reshape(n, 3, 512, 512)
    yield case("Add to triples", points, normal(3))
    yield case("Mul of triples by a column", points, normal(n * 65536, 1), data=2)
    yield case("Transpose of triples", points)
    yield case("Transpose to triples", normal(n, 3, 65536), perm=[0, 2, 1])
    yield case("Transpose of bytes", pixels, perm=[0, 3, 1, 2])
    yield case("Transpose of short axes", normal(n * 4096, 8, 8), perm=[0, 2, 1])
    yield case("Transpose of six axes", normal(n * 4, 8, 7, 8, 7, 24), perm=[0, 1, 3, 2, 4, 5])
    yield case("Gather of triples", points, integers(65536, n * 65536), data=2)
    yield case("Gather of bytes", integers(256, 1000, dtype=u8), ids, data=2)
    yield case("GatherND of elements", x, integers(256, n * 65536, 2), data=2)
    yield case("ScatterND of elements", x, integers(256, n * 65536, 2), long[::4].copy(), data=3)
    yield case("Slice backwards", photo, i64([-1]), i64([-4]), i64([3]), i64([-1]))
    yield case("Slice of a column", x, i64([3]), i64([4]), i64([1]))
    yield case("Split of triples", points, i64([1, 1, 1]), axis=1, outputs=3)
    yield case("Concat of columns", *[long[: n * 16384, None]] * 12, data=12, axis=1)
    yield case("Concat of 100", *[normal(n * 8, 300)] * 100, data=100, axis=0)
    yield case("Pad of pixels", photo, i64([0, 2, 2, 0] * 2), mode="reflect")
    yield case("Tile of triples", points, i64([1, 4]))
    yield case("Where of integers", ids > 500, ids, i64(0), data=2)
    yield case("Cast of bytes", pixels, to=TensorProto.FLOAT)
    yield case("Cast to bytes", np.abs(x) * 40, to=TensorProto.UINT8)
    yield case("Div of int64", ids, ids[::-1] + 1, data=2)
    yield case("Pow of doubles", np.float64(uniform(n * 256, 1024)), np.float64(1.5))
    yield case("ReduceSum of a middle axis", cube, i64([1]))
    yield case("ReduceMean of pixels", photo, i64([1, 2]))
    yield case("ReduceSum of tall columns", points, i64([0]))
    yield case("ReduceSum of integers", ids, i64([1]))
    yield case("ReduceMax of bytes", planes, i64([2, 3]))
    yield case("ArgMax of a vector", long)
    yield case("ArgMax of 21", normal(n * 16384, 21), axis=1)
    yield case("Softmax of 21", normal(n * 16384, 21))
    yield case("Softmax of a middle axis", cube, axis=1)
    yield case("LayerNormalization of 12", normal(n * 16384, 12), normal(12), normal(12))
    yield case("CumSum of tall columns", points, i64(0))
    yield case("CumSum backwards", x, i64(1), reverse=1, exclusive=1)
    yield case("TopK of columns", x, i64([5]), axis=0, outputs=2)
    yield case("TopK of the least", x, i64([1]), largest=0, outputs=2)
    yield case("TopK of doubles", np.float64(x), i64([100]), outputs=2)
    yield case("TopK of sorted rows", np.sort(x), i64([10]), outputs=2)
    yield case("NonZero of a volume", cube > 0)
    yield case("MaxPool of bytes", planes, kernel_shape=[2, 2], strides=[2, 2])
    yield case("AveragePool of 101", normal(n, 4, 16000), kernel_shape=[101])
    yield case("AveragePool of 31 x 31", normal(n, 1, 128, 128), kernel_shape=[31, 31])
    yield case("Resize of pixels", photo, None, f32([1, 2, 2, 1]), mode="linear")
    yield case("Resize of bytes", planes, None, f32([1, 1, 2, 2]))
    yield case("MatMul of integers", ids[:, :128].copy(), integers(9, 128, 128))
    yield case("MatMul of doubles", np.float64(x), np.float64(normal(1024, 256)))
    yield case("MatMul of triples", points, normal(3, 3))
    yield case("Einsum of three", *[normal(n, 96, 96)] * 3, data=3, equation="bij,bjk,bkl->bil")
    yield case("Einsum of rows", x, x, data=2, equation="ij,ij->i")
    yield case("Det of 512", normal(n, 512, 512) / 14)


FAMILIES = [
    *(elementwise, reductions, movement, selection, images, algebra),
    *(quantized, tables, transformers, control, layouts),
]
