"""A case of realistic size for each PyTorch operator, for pytorch_operators.py."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import randn
from torch.nn import functional as F

aten = torch.ops.aten


@dataclass
class Case:
    label: str
    function: Callable
    inputs: list
    is_random: bool


def case(label, function, *inputs, is_random=False):
    return Case(label, function, [*inputs], is_random)


def each(module, names, *inputs, **keywords):
    """Yield a case for each of a module's functions that is named."""
    for name in names.split():
        function = getattr(module, name)
        yield case(name, lambda *given, call=function: call(*given, **keywords), *inputs)


def along(axis, names, suffix, x):
    """Yield a case for each of the functions that are named, along an axis."""
    for name in names.split():
        function = getattr(torch, name)
        yield case(name + suffix, lambda a, call=function: call(a, axis), x)


def uniform(*shape):
    return torch.rand(shape) * 0.8 + 0.1


def integers(high, *shape, dtype=torch.int64):
    return torch.randint(high, shape, dtype=dtype)


def elementwise(n):
    x, y, share = randn(n * 512, 1024), randn(n * 512, 1024), uniform(n * 512, 1024)
    ids, others = integers(1000, n * 512, 1024), integers(30, n * 512, 1024) + 1
    unary = """abs angle asinh atan ceil cos cosh erf erfc exp exp2 expm1 floor frac isinf isnan neg
        nan_to_num relu round sigmoid sign signbit sin sinc sinh tan tanh trunc clone"""
    yield from each(torch, unary, x)
    unary = "acos asin atanh digamma erfinv lgamma log log10 log1p log2 logit reciprocal rsqrt sqrt"
    yield from each(torch, unary, share)
    yield from each(torch, "acosh", share + 1)
    unary = "elu gelu glu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish silu softplus"
    yield from each(F, unary, x)
    binary = """add sub mul div atan2 copysign eq ne lt le gt ge fmax fmin maximum minimum hypot
        logaddexp fmod remainder floor_divide"""
    yield from each(torch, binary, x, y)
    yield from each(torch, "pow xlogy", share, share.flip(0))
    yield from each(torch, "logical_and logical_or logical_xor", x > 0, y > 0)
    yield from each(torch, "logical_not bitwise_not", x > 0)
    binary = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
    yield from each(torch, binary, ids, others)
    yield from each(torch, "ldexp", x, others.int())
    yield from each(torch, "where", x > 0, x, y)
    yield case("remainder of integers", torch.remainder, ids, others)
    yield case("floor_divide by a number", lambda a: a // 7, ids)
    yield case("pow of integers", lambda a: a**3, ids)
    yield case("pow by a number", lambda a: a**1.5, share)
    yield case("round to decimals", lambda a: a.round(decimals=2), x)
    yield case("clamp", lambda a: a.clamp(-1, 1), x)
    yield case("gelu by tanh", lambda a: F.gelu(a, approximate="tanh"), x)
    for name in ("float16", "bfloat16", "float64", "int64", "uint8", "float8_e4m3fn"):
        dtype = getattr(torch, name)
        yield case(f"to {name}", lambda a, to=dtype: a.to(to).float(), share * 99)
    for name in ("exp", "log", "sin", "tanh", "erf", "sigmoid"):
        yield case(f"{name} of doubles", getattr(torch, name), share.double())
    yield case("add of bytes", torch.add, ids.byte(), others.byte())
    yield case("silu of bfloat16", F.silu, x.bfloat16())
    yield case("mul of complex", torch.mul, torch.complex(x, y), torch.complex(y, x))
    yield case("abs of complex", torch.abs, torch.complex(x, y))
    yield from each(torch, "polar complex", share, y)
    for name in ("rand_like", "randn_like", "bernoulli"):
        function = getattr(torch, name)
        yield case(name, lambda a, draw=function: draw(a) + a, share, is_random=True)


def reductions(n):
    x, image, long = randn(n * 512, 1024), randn(n, 64, 96, 96), randn(n * 500_000)
    names = """sum mean prod amax amin max min argmax argmin var var_mean logsumexp softmax
        log_softmax cumsum cumprod cummax logcumsumexp"""
    yield from along(1, names, "", 1 + x / 64)
    yield from along(0, names, " of columns", 1 + x / 64)
    yield from along(0, "cumsum cummin logcumsumexp softmax", " of a vector", long)
    yield from along(1, "sum max softmax cumsum", " of triples", randn(n * 100_000, 3))
    yield from along(1, "argmax softmax", " of channels", image)
    for name in ("sum", "max", "argmax", "std", "norm", "count_nonzero"):
        yield case(f"{name} of all", getattr(torch, name), x)
    yield from each(torch, "any all", x > 3, dim=1)
    yield case("vector_norm", lambda a: torch.linalg.vector_norm(a, dim=1), x)
    yield case("vector_norm of order 3", lambda a: torch.linalg.vector_norm(a, 3, dim=1), x)
    yield from each(F, "normalize", x)
    yield from each(F, "cosine_similarity mse_loss", x, x.flip(0))
    yield from each(F, "cross_entropy nll_loss", x, integers(1024, n * 512))
    yield case("layer_norm", lambda a, w: F.layer_norm(a, [1024], w, w), x, randn(1024))
    yield case("rms_norm", lambda a, w: F.rms_norm(a, [1024], w), x, randn(1024))
    yield case("group_norm", lambda a, w: F.group_norm(a, 8, w, w), image, randn(64))
    yield from each(F, "batch_norm", image, *(uniform(64) for _ in range(4)))
    yield from each(F, "instance_norm", image)
    yield from each(F, "local_response_norm", image, size=5)


def movement(n):
    x, image, rows = randn(n * 512, 1024), randn(n, 64, 96, 96), integers(512, n * 512)
    places, few, mask = integers(1024, n * 512, 256), randn(n * 512, 256), x > 0.5
    order, flat = torch.randperm(n * 512), integers(512 * 1024, n * 100_000)
    yield case("transpose", lambda a: a.t().contiguous(), x)
    yield case("transpose of bfloat16", lambda a: a.t().contiguous(), x.bfloat16())
    yield case("transpose of doubles", lambda a: a.t().contiguous(), x.double())
    yield case("permute", lambda a: a.permute(0, 2, 3, 1).contiguous(), image)
    photo = integers(256, n, 480, 640, 3, dtype=torch.uint8)
    yield case("permute a photo", lambda a: a.permute(0, 3, 1, 2).contiguous() / 255, photo)
    yield case("slice", lambda a: a[:, 3::2].clone(), x)
    yield case("split", lambda a: [part * 2 for part in a.split([1000, 24], 1)], x)
    yield case("expand", lambda a: a[:, :1].expand(-1, 1024).contiguous(), x)
    yield case("repeat", lambda a: a[:, :100].repeat(1, 10), x)
    yield case("repeat_interleave", lambda a: a.repeat_interleave(3, 1), x)
    yield case("repeat_interleave by counts", lambda a, c: a.repeat_interleave(c, 0), x, rows % 3)
    yield case("cat", lambda a: torch.cat([a, a, a], 1), x)
    yield case("stack", lambda a: torch.stack([a, -a], 2), x)
    yield case("unfold", lambda a: a.unfold(1, 8, 4).contiguous(), x)
    yield case("as_strided_copy", lambda a: torch.as_strided_copy(a, (len(a), 512), (1000, 2)), x)
    yield case("roll", lambda a: a.roll((3, 5), (2, 3)), image)
    yield from each(torch, "flip", x, dims=[1])
    yield from each(torch, "tril triu zeros_like", x)
    yield case("diag_embed", torch.diag_embed, randn(n * 128, 64))
    yield case("diagonal_scatter", lambda a: a.diagonal_scatter(a.diagonal() * 2), x)
    yield case("slice_scatter", lambda a: a.slice_scatter(a[:, :512], 1, 0, 1024, 2), x)
    yield case("arange", lambda a: torch.arange(a.numel()), x)
    for mode in ("constant", "reflect", "replicate", "circular"):
        yield case(f"pad {mode}", lambda a, mode=mode: F.pad(a, [2] * 4, mode), image)
    yield case("pad reflect in 1-D", lambda a: F.pad(a, [200] * 2, "reflect"), randn(n, 1, 480_000))
    yield from each(F, "pixel_shuffle", image, upscale_factor=2)
    yield from each(F, "pixel_unshuffle", image, downscale_factor=2)
    yield from each(F, "one_hot", rows, num_classes=1024)
    yield from each(F, "embedding", rows, x)
    bags, table = integers(10_000, n * 20_000), randn(10_000, 64)
    starts = integers(len(bags), n * 500).sort().values * torch.arange(n * 500).sign()
    yield from each(F, "embedding_bag", bags, table, starts)
    yield case("embedding_bag max", lambda *a: F.embedding_bag(*a, mode="max"), bags, table, starts)
    yield case("index_select", lambda a, i: a.index_select(1, i), x, integers(1024, 512))
    yield case("index", lambda a, i: a[i], x, rows)
    yield case("index by two", lambda a, i: a[i % 512, i // 512], x, flat)
    yield case("gather", lambda a, i: a.gather(1, i), x, places)
    yield from each(torch, "take", x, flat)
    yield case("put", lambda a, i: a.put(i, i.float(), accumulate=True), x, flat)
    yield case("scatter", lambda a, i: a.scatter(1, i, 1.0), x, places)
    yield case("scatter_add", lambda a, i, b: a.scatter_add(1, i, b), x, places, few)
    yield case(
        "scatter_add of rows", lambda a, i: a.scatter_add(0, i[:, None].expand_as(a), a), x, rows
    )
    for how in ("amax", "mean"):
        arguments = x, places, few
        label = f"scatter_reduce {how}"
        yield case(label, lambda a, i, b, how=how: a.scatter_reduce(1, i, b, how), *arguments)
    yield case("index_add", lambda a, i: a.index_add(0, i, a), x, rows)
    yield case("index_reduce", lambda a, i: a.index_reduce(0, i, a, "amax"), x, rows)
    yield case("index_copy", lambda a, i: a.index_copy(0, i, a), x, order)
    yield case("index_put", lambda a, i: a.index_put((i,), a), x, order)
    yield case("index_fill", lambda a, i: a.index_fill(0, i[:64], 0), x, rows)
    yield case("masked_fill", lambda a, m: a.masked_fill(m, 0), x, mask)
    yield from each(torch, "masked_scatter", x, mask, x)
    yield from each(torch, "masked_select", x, mask)
    yield case("index by a mask of rows", lambda a, m: a[m], x, rows > 256)
    yield from each(torch, "nonzero", mask)
    yield from each(torch, "nonzero_static", mask, size=1000)


def selection(n):
    x, long, ids = randn(n * 128, 1024), randn(n * 100_000), integers(30_000, n * 100_000)
    yield from each(torch, "sort argsort median nanmedian mode", x, dim=1)
    yield case("sort of columns", lambda a: a.sort(dim=0, stable=True), x)
    yield case("sort of a vector", lambda a: a.sort(stable=True), long)
    yield case("sort of integers", lambda a: a.sort(stable=True), ids)
    yield case("sort of short rows", lambda a: a.sort(stable=True), randn(n * 16_384, 8))
    yield case("median of all", torch.median, long)
    yield case("quantile", lambda a: a.quantile(0.9, 1), x)
    yield from each(torch, "kthvalue", x, k=300)
    yield from each(torch, "topk", randn(n * 4, 50_257), k=50)
    yield case("topk of experts", lambda a: a.topk(4), randn(n * 2048, 64))
    yield from each(torch, "unique unique_consecutive", ids, return_counts=True)
    yield case("unique of rows", lambda a: a.unique(dim=0), integers(2, n * 2000, 24))
    yield from each(torch, "bincount", ids)
    yield from each(torch, "histc", long, bins=256, min=-3, max=3)
    yield from each(torch, "searchsorted", long.sort().values, long)
    yield from each(torch, "bucketize", long, torch.linspace(-3, 3, 256))
    yield from each(torch, "isin", ids, ids[: n * 1000].clone())


def images(n):
    image, photo, volume = randn(n, 64, 56, 56), randn(n, 3, 384, 384), randn(n, 16, 16, 40, 40)
    yield from each(F, "conv1d", randn(n, 64, 4000), randn(64, 64, 5))
    yield from each(F, "conv2d", image, randn(64, 64, 3, 3))
    yield from each(F, "conv3d", volume, randn(16, 16, 3, 3, 3))
    yield case(
        "conv2d depthwise", lambda a, w: F.conv2d(a, w, groups=64), image, randn(64, 1, 7, 7)
    )
    yield from each(F, "conv_transpose1d", randn(n, 64, 1000), randn(64, 32, 16), stride=8)
    yield from each(F, "conv_transpose2d", image, randn(64, 32, 4, 4), stride=2)
    yield from each(F, "max_pool2d avg_pool2d", image, kernel_size=3, stride=2)
    yield from each(F, "max_pool3d avg_pool3d", volume, kernel_size=2)
    yield from each(F, "max_pool1d avg_pool1d", randn(n, 64, 8000), kernel_size=4)
    yield case("max_pool2d with indices", lambda a: F.max_pool2d(a, 3, return_indices=True), image)
    yield from each(F, "adaptive_avg_pool2d adaptive_max_pool2d", image, output_size=6)
    yield from each(F, "adaptive_avg_pool3d adaptive_max_pool3d", volume, output_size=3)
    yield from each(F, "max_unpool2d", *F.max_pool2d(photo, 2, return_indices=True), kernel_size=2)
    for mode in ("nearest", "bilinear", "bicubic"):
        label = f"interpolate {mode}"
        yield case(label, lambda a, mode=mode: F.interpolate(a, scale_factor=2, mode=mode), image)
    for mode in ("bilinear", "bicubic"):
        options = {"size": 224, "mode": mode, "antialias": True}
        yield case(
            f"interpolate {mode} smoothly", lambda a, o=options: F.interpolate(a, **o), photo
        )
    yield case("interpolate area", lambda a: F.interpolate(a, 224, mode="area"), photo)
    yield case("interpolate trilinear", lambda a: F.interpolate(a, 48, mode="trilinear"), volume)
    yield from each(F, "grid_sample", image, uniform(n, 56, 56, 2), align_corners=False)
    grid = uniform(n, 16, 40, 40, 3)
    yield case("grid_sample in 3-D", lambda *a: F.grid_sample(*a, align_corners=True), volume, grid)
    yield case("im2col", lambda a: F.unfold(a, 3), image)
    yield case("col2im", lambda a: F.fold(a, 56, 3), randn(n, 32 * 9, 54 * 54))


def gradients(n):
    image, small, weight = randn(n, 64, 56, 56), randn(n, 64, 28, 28), randn(64, 64, 3, 3)
    window = [2, 2], [2, 2], [0, 0]
    places = F.max_pool2d(image, 2, return_indices=True)[1]

    def convolution(g, a, w):
        ones, wanted = [1, 1], [True, True, False]
        return aten.convolution_backward(g, a, w, None, *[ones] * 3, False, [0, 0], 1, wanted)[:2]

    def average(g, a):
        return aten.avg_pool2d_backward(g, a, *window, False, True, None)

    def largest(g, a, i):
        return aten.max_pool2d_with_indices_backward(g, a, *window, [1, 1], False, i)

    yield case("convolution_backward", convolution, image, image.flip(1), weight)
    yield case("avg_pool2d_backward", average, small, image)
    yield case("max_pool2d_with_indices_backward", largest, small, image, places)
    yield from each(aten, "_adaptive_avg_pool2d_backward", randn(n, 64, 6, 6), image)


def algebra(n):
    x, weight, heads = randn(n * 64, 768), randn(768, 768), randn(n, 12, 128, 64)
    yield from each(torch, "mm", x, weight)
    yield from each(F, "linear", x, weight, randn(768))
    yield case("mm of doubles", torch.mm, x.double(), weight.double())
    yield case("mm of bfloat16", torch.mm, x.bfloat16(), weight.bfloat16())
    yield case("mm of complex", torch.mm, x[:, :256] * 1j, weight[:256, :256] * 1j)
    yield from each(torch, "_int_mm", (x * 9).char(), (weight * 9).char())
    yield from each(torch, "bmm", heads.flatten(0, 1), randn(n * 12, 64, 128))
    yield case("bmm of 4 x 4", torch.bmm, randn(n * 16_384, 4, 4), randn(n * 16_384, 4, 4))
    yield from each(
        torch, "baddbmm addbmm", randn(128), heads.flatten(0, 1), randn(n * 12, 64, 128)
    )
    yield from each(torch, "mv", randn(n * 1024, 768), randn(768))
    yield from each(torch, "dot", randn(n * 500_000), randn(n * 500_000))
    yield from each(torch, "outer", randn(n * 512), randn(1024))
    yield from each(torch, "cross", randn(n * 100_000, 3), randn(n * 100_000, 3), dim=1)
    yield from each(F, "bilinear", randn(n * 64, 128), randn(n * 64, 128), randn(32, 128, 128))
    yield from each(torch, "cdist", randn(n * 256, 64), randn(512, 64))
    yield case("cdist of order 1", lambda a, b: torch.cdist(a, b, 1), x[:, :64], randn(512, 64))
    yield from each(torch, "pdist", randn(int(n**0.5 * 256), 64))
    yield from each(torch, "det", randn(n * 4096, 4, 4))
    yield case("det of 128", torch.det, randn(n, 128, 128) / 8)
    triangle = randn(256, 256).triu() / 16 + torch.eye(256) * 2
    yield from each(torch.linalg, "solve_triangular", triangle, randn(256, n * 64), upper=True)
    yield from each(F, "scaled_dot_product_attention", heads, heads.flip(1), heads.flip(2))
    for name in ("RNN", "GRU"):
        yield case(name, getattr(torch.nn, name)(128, 128), randn(50, n * 4, 128))
    encoder = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).eval()
    yield case("TransformerEncoderLayer", encoder, randn(n, 128, 256))
    yield from each(torch.fft, "rfft", randn(n * 128, 1024))
    yield from each(torch.fft, "fft irfft", randn(n * 128, 1025, dtype=torch.complex64))
    yield from each(torch.fft, "rfft2", randn(n * 4, 256, 256))
    yield case("rfft of a vector", torch.fft.rfft, randn(n * 48_000))

    def spectrogram(a, window):
        return torch.stft(a, 400, 160, window=window, return_complex=True).abs()

    yield case("stft", spectrogram, randn(n * 48_000), torch.hann_window(400))


def layouts(n):
    """Short, long and middle axes, channels-last images, and types other than float32."""
    x, long, points = randn(n * 512, 1024), randn(n * 500_000), randn(n * 100_000, 3)
    image = randn(n, 64, 96, 96).contiguous(memory_format=torch.channels_last)
    volume, ids = randn(n, 8, 32, 48, 48), integers(1000, n * 512, 1024)
    yield case("add of a transposed", lambda a: a[:, :512].t() + a.view(1024, -1)[:512], x)
    yield from along(1, "softmax sum cumsum argmax", " of bfloat16", x.bfloat16())
    yield from along(1, "softmax var cumsum sort", " of doubles", x[: n * 128].double())
    yield from along(1, "sum cumsum amax", " of integers", ids)
    yield from along(1, "sum any cumsum", " of flags", x > 3)
    yield from along(0, "mean var amax", " of tall columns", points)
    yield from along(0, "median mode", " of columns", x[: n * 128])
    yield from along(1, "median sort", " of triples", points)
    yield case("topk of a tenth", lambda a: a.topk(len(a) // 10).values, long)
    yield case("sort of equal keys", lambda a: a.sort(stable=True), (long[::5] > 0).float())
    yield case("unique of floats", torch.unique, long[::5].round(decimals=2))
    yield case("norm of triples", lambda a: a.norm(dim=1), points)
    yield case("vector_norm of order 1.5", lambda a: torch.linalg.vector_norm(a, 1.5, dim=1), x)
    yield case("cdist of triples", lambda a: torch.cdist(a[::100], a[:512]), points)
    yield case("diff", torch.diff, long)
    yield case("rot90", lambda a: a.rot90().contiguous(), x)
    yield case("flip of bytes", lambda a: a.flip(1), ids.byte())
    yield case("kron", lambda a: torch.kron(a[:, :64].contiguous(), a[:4, :4].contiguous()), x)
    yield case("unfold and mean", lambda a: a.unfold(0, 100, 1).mean(1), long[::10].clone())
    yield case(
        "unfold and median", lambda a: a.unfold(0, 9, 1).median(1).values, long[::10].clone()
    )
    yield case("index_put by a mask", lambda a: a.index_put((a > 0,), a[a > 0] * 2), x)
    yield case(
        "index_add of triples",
        lambda a, i: a.index_add(0, i, a),
        points,
        integers(999, len(points)),
    )
    yield case("randperm", lambda a: a[torch.randperm(len(a))], points, is_random=True)
    yield case("dropout", lambda a: F.dropout(a, 0.1, True), x, is_random=True)
    yield case("pad in 3-D", lambda a: F.pad(a, [1] * 6, "replicate"), volume)
    yield case("max_pool2d of channels last", lambda a: F.max_pool2d(a, 3, 2, 1), image)
    yield case("group_norm of channels last", lambda a: F.group_norm(a, 8), image)
    yield case(
        "interpolate of channels last", lambda a: F.interpolate(a, 150, mode="bilinear"), image
    )
    yield case("adaptive_avg_pool2d to one", lambda a: F.adaptive_avg_pool2d(a, 1), image)
    yield case("adaptive_avg_pool1d", lambda a: F.adaptive_avg_pool1d(a, 300), x)
    yield case("max_pool1d of 101", lambda a: F.max_pool1d(a, 101, 1, 50), x[: n * 64])
    yield case("conv1d of 1001 taps", F.conv1d, randn(n, 1, 16_000), randn(1, 1, 1001))
    yield case("conv2d of doubles", F.conv2d, image[:, :16].double(), randn(16, 16, 3, 3).double())
    yield case("mm of integers", torch.mm, ids[:, :128].contiguous(), integers(9, 128, 128))
    yield case("mm to 2 columns", torch.mm, x, randn(1024, 2))
    yield case("mm of long rows", lambda a: a.t() @ a, points)


FAMILIES = [elementwise, reductions, movement, selection, images, gradients, algebra, layouts]
