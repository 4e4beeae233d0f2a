"""Decoders of activations."""

from __future__ import annotations

from planish.frontends.onnx.registry import operator
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.checks import choice
from planish.ops.core.elementwise import broadcast_to, cast, pointwise
from planish.ops.nn import activations
from planish.ops.nn.activations import activate

_GELUS = {"none": activations.gelu, "tanh": activations.gelu_tanh}


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return pointwise(activations.relu, x)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return pointwise(activations.leaky_relu, x, broadcast_to(slope, x.shape))


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activate(activations.leaky_relu, x, alpha=alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activate(activations.thresholded_relu, x, alpha=alpha)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activate(activations.elu, x, alpha=alpha)


@operator("Selu")
def selu(
    x: Tensor, *, alpha: float = activations.SELU_ALPHA, gamma: float = activations.SELU_GAMMA
) -> Tensor:
    return activate(activations.selu, x, alpha=alpha, gamma=gamma)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activate(activations.celu, x, alpha=alpha)


@operator("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return activate(activations.sigmoid, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return activate(activations.hard_sigmoid, x, alpha=alpha, beta=beta)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activate(activations.swish, x, alpha=alpha)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return activate(activations.hard_swish, x)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return activate(activations.softplus, x)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return activate(activations.softsign, x)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return activate(activations.mish, x)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return activate(choice("approximate", approximate, _GELUS), x)


@operator("GeGLU")
def geglu(gate: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return activations.gated(choice("approximate", approximate, _GELUS), gate, x)


@operator("SwiGLU")
def swiglu(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.gated(activations.swish, gate, x, alpha=alpha)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.dtype.is_float else cast(x, DType.float64)
    return cast(activate(activations.shrink, real, bias=bias, threshold=lambd), x.dtype)
