"""The ways in which models spell a matmul with narrow weights. Each maps `x` to `y`."""

import ml_dtypes
import numpy as np
from support.arrays import noise
from support.built import assert_close, beside_guard_pages
from support.onnx_models import attributes, make_model
from support.onnx_text import evaluated, read

from planish.jit.compiler import compile_source


def check_matmul(made, x, run):
    """Compare with the model's own graph. It rounds float16 weights, which a kernel need not."""
    x = x.astype(read(made).inputs[0].dtype)
    tolerance = 2e-6 if x.dtype == np.float32 else 2e-3
    assert_close(run(beside_guard_pages(x)), *evaluated(read(made), x=x), tolerance)


def check(made, device, *row_counts):
    program = compile_source(read(made), device)
    for rows in row_counts:
        x = noise(rows, program.inputs[0].shape[1])
        check_matmul(made, x, lambda x: program.run({"x": x})["y"])


def codes(dtype, *shape):
    """Every finite code of the type, in a seeded order."""
    dtype = np.dtype(dtype)
    info = ml_dtypes.finfo if "float" in dtype.name else ml_dtypes.iinfo
    every = np.arange(1 << info(dtype).bits, dtype=np.uint8).view(dtype)
    return np.random.default_rng(shape).choice(every[np.isfinite(np.float32(every))], shape)


def model(nodes, depth, dtype=np.float32, **constants):
    made = make_model(nodes, {"x": np.zeros((1, depth), dtype)}, 23, **constants)
    made.graph.input[0].type.tensor_type.shape.dim[1].dim_value = depth
    made.ir_version = 11
    return made


def dequantized(dtype, depth, width, block=None, *, axis=0, zero=False):
    """With no `block`, there is a scale for each index of `axis`."""
    shape = [depth, width]
    shape = (
        [-(-n // block) if a == axis else n for a, n in enumerate(shape)]
        if block
        else [shape[axis]]
    )
    zeros = {"z": codes(dtype, *shape)} if zero else {}
    options = attributes(axis=axis, block_size=block)
    nodes = f"w = DequantizeLinear {options} (q, s{', z' * zero})  y = MatMul(x, w)"
    return model(nodes, depth, q=codes(dtype, depth, width), s=noise(*shape), **zeros)


def n_bits(bits, depth, width, block, zero=None, *, groups=False, dtype=np.float32):
    blocks = -(-depth // block)
    given = {
        "q": codes(np.uint8, width, blocks, block * bits // 8),
        "s": noise(width, blocks, dtype=dtype),
        "z": {
            None: None,
            "packed": codes(np.uint8, width, -(-blocks * bits // 8)),
            "float": noise(width, blocks, dtype=dtype) + 3,
        }[zero],
        "g": np.random.default_rng(0).integers(0, blocks, depth, np.int32) if groups else None,
        "bias": noise(width, dtype=dtype),
    }
    names = ", ".join('""' if x is None else name for name, x in given.items())
    options = attributes(K=depth, N=width, bits=bits, block_size=block)
    constants = {name: x for name, x in given.items() if x is not None}
    return model(f"y = com.microsoft.MatMulNBits {options} (x, {names})", depth, dtype, **constants)


def bnb4(kind, depth, width, block):
    options = attributes(K=depth, N=width, block_size=block, quant_type=kind)
    q, s = codes(np.uint8, depth * width // 2), noise(-(-depth * width // block))
    return model(f"y = com.microsoft.MatMulBnb4 {options} (x, q, s)", depth, q=q, s=s)


def widened(dtype, depth, width):
    nodes = "w = Cast <to=1> (q)  y = MatMul(x, w)"
    return model(nodes, depth, q=(noise(depth, width) * 30).astype(dtype))


def transposed_gemm(depth, width):
    nodes = "w = DequantizeLinear <axis=0> (q, s)  y = Gemm <transB=1, alpha=0.5> (x, w, s)"
    return model(nodes, depth, q=codes(np.int8, width, depth), s=noise(width))


MATMULS = {
    # Each with the bits of a code, and the steps of depth that share a scale.
    "int4": (dequantized(ml_dtypes.int4, 1120, 83, 32), 4, 32),
    "uint4 with a short last block": (dequantized(ml_dtypes.uint4, 75, 40, 16, zero=True), 4, 16),
    "int4 in odd blocks": (dequantized(ml_dtypes.int4, 60, 17, 12, zero=True), 4, 12),
    "int4 in blocks across": (dequantized(ml_dtypes.int4, 40, 96, 32, axis=1), 4, 1),
    "fp4": (dequantized(ml_dtypes.float4_e2m1fn, 96, 70, 16), 4, 16),
    "uint8 by channel": (dequantized(np.uint8, 1101, 35, axis=1, zero=True), 8, 1101),
    "int8 by row": (dequantized(np.int8, 45, 20, zero=True), 8, 1),
    "fp8 by channel": (dequantized(ml_dtypes.float8_e4m3fn, 64, 48, axis=1), 8, 64),
    "int8 in a Gemm": (transposed_gemm(50, 20), 8, 50),
    "int8 that is cast": (widened(np.int8, 30, 20), 8, 30),
    "MatMulNBits": (n_bits(4, 256, 130, 128), 4, 128),
    "MatMulNBits of 2 bits": (n_bits(2, 100, 33, 32, "packed"), 2, 32),
    "MatMulNBits of 8 bits": (n_bits(8, 64, 33, 16, "float"), 8, 16),
    "MatMulNBits with groups": (n_bits(4, 96, 40, 32, "packed", groups=True), 4, 1),
    "MatMulNBits in float16": (n_bits(4, 64, 20, 32, "float", dtype=np.float16), 4, 32),
    "NF4": (bnb4(1, 128, 40, 64), 4, 64),
    "FP4 in blocks that span columns": (bnb4(0, 48, 20, 64), 4, 16),
}
