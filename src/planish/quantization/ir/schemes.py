"""The schemes that `quantize=` takes, and the type that each stores."""

from planish.errors import InputError
from planish.ir.dtypes import DType

SCHEMES = {"int8": DType.int8, "int4": DType.uint4, "fp8": DType.float8_e4m3fn}


def scheme_named(name: object) -> str:
    if not isinstance(name, str) or name not in SCHEMES:
        raise InputError(f"quantize must be None, 'int8', 'int4' or 'fp8', not {name!r}")
    return name
