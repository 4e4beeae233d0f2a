"""Decoders of the string operators and ImageDecoder."""

from __future__ import annotations

from collections.abc import Sequence

from planish.errors import ModelError
from planish.frontends.onnx.registry import operator
from planish.ir.dtypes import DType
from planish.ir.forms import tensor_form
from planish.ops.builder import Tensor
from planish.ops.checks import choice
from planish.ops.core import strings

operator("StringConcat", strings=True)(strings.concatenate)


@operator("StringSplit", strings=True)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> list[Tensor]:
    return strings.split(x, delimiter, maxsplit)


@operator("StringNormalizer", strings=True)
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Tensor:
    if locale[:3] in ("az", "az_", "lt", "lt_", "tr", "tr_"):
        raise ModelError(f"locale {locale!r} has case rules of its own, which are not supported")
    case = case_change_action.lower()
    return strings.normalize(x, stopwords, case, case_sensitive=bool(is_case_sensitive))


@operator("RegexFullMatch", strings=True)
def regex_full_match(x: Tensor, *, pattern: str = "") -> Tensor:
    return strings.full_match(x, pattern)


@operator("ImageDecoder")
def image_decoder(data: Tensor, *, pixel_format: str = "RGB") -> Tensor:
    channels = choice("pixel_format", pixel_format, {"RGB": 3, "BGR": 3, "Grayscale": 1})
    if data.dtype is not DType.uint8:
        raise ModelError(f"an encoded image must be uint8, not {data.dtype}")
    form = tensor_form(DType.uint8, (None, None, channels))
    return data.graph.call("decode_image", [data], form, pixel_format=pixel_format)[0]
