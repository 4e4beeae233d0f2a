"""Calls ONNX Runtime's C interface, whose tables of functions only ever grow at their ends."""

from __future__ import annotations

import ctypes
import enum
from ctypes import POINTER, byref, c_char_p, c_size_t, c_uint32, c_void_p
from typing import Any

from planish.errors import ModelError

NAME = "PlanishExecutionProvider"
VERSION = 23
"""Of the interface. A later ONNX Runtime reads only those members of our structures that it has."""


class Api(enum.IntEnum):
    """Places in `OrtApi`."""

    CreateStatus = 0
    GetErrorMessage = 2
    GetTensorMutableData = 51
    CastTypeInfoToTensorInfo = 55
    GetOnnxTypeFromTypeInfo = 56
    GetTensorElementType = 60
    GetDimensionsCount = 61
    GetDimensions = 62
    GetSymbolicDimensions = 63
    GetTensorTypeAndShape = 65
    KernelContext_GetInput = 90
    KernelContext_GetOutput = 91
    ReleaseStatus = 93
    ReleaseValue = 96
    ReleaseTensorTypeAndShapeInfo = 99
    ReadOpAttr = 272
    GetValueInfoName = 289
    GetValueInfoTypeInfo = 290
    GetKeyValuePairs = 298
    ReleaseKeyValuePairs = 300
    HardwareDevice_Type = 307
    GetEpApi = 317
    GetTensorSizeInBytes = 318
    ValueInfo_GetInitializerValue = 326
    ValueInfo_IsConstantInitializer = 331
    Graph_GetNumOperatorSets = 336
    Graph_GetOperatorSets = 337
    Graph_GetNumInputs = 338
    Graph_GetInputs = 339
    Graph_GetNumOutputs = 340
    Graph_GetOutputs = 341
    Graph_GetNumInitializers = 342
    Graph_GetInitializers = 343
    Graph_GetNumNodes = 344
    Graph_GetNodes = 345
    Graph_GetParentNode = 346
    Node_GetName = 349
    Node_GetOperatorType = 350
    Node_GetDomain = 351
    Node_GetNumInputs = 353
    Node_GetInputs = 354
    Node_GetNumOutputs = 355
    Node_GetOutputs = 356
    Node_GetNumImplicitInputs = 357
    Node_GetImplicitInputs = 358
    Node_GetNumAttributes = 359
    Node_GetAttributes = 360
    OpAttr_GetTensorAttributeAsOrtValue = 362
    OpAttr_GetType = 363
    OpAttr_GetName = 364
    Node_GetNumSubgraphs = 365
    Node_GetSubgraphs = 366
    Node_GetEpName = 368
    GetTensorData = 378
    GetSessionOptionsConfigEntries = 379
    TensorTypeAndShape_HasShape = 390
    """From version 24 on."""


class EpApi(enum.IntEnum):
    """Places in `OrtEpApi`."""

    CreateEpDevice = 0
    EpGraphSupportInfo_AddNodesToFuse = 2


class Code(enum.IntEnum):
    """Of `OrtErrorCode`."""

    fail = 1
    invalid_argument = 2
    provider_failed = 11
    """Python's sessions answer this one by falling back to the CPU provider."""


def _entry(table: int, place: int, result: Any = c_void_p) -> Any:
    return ctypes.CFUNCTYPE(result)(c_void_p.from_address(table + 8 * place).value or 0)


class Runtime:
    """One ONNX Runtime, from its `OrtApiBase`. Pointers are plain integers."""

    def __init__(self, base: int) -> None:
        self.release = _entry(base, 1, c_char_p)().decode()
        self.version = int(self.release.split(".")[1]) if self.release[:2] == "1." else 1 << 30
        # It gives one table for every version that it knows.
        self.table: int = _entry(base, 0)(c_uint32(min(self.version, VERSION + 1)))

    def plain(self, function: Api | EpApi, *arguments: Any, result: Any = c_void_p) -> Any:
        table = self.table if isinstance(function, Api) else self.plain(Api.GetEpApi)
        words = (c_void_p(x) if isinstance(x, int) else x for x in arguments)
        return _entry(table, function, result)(*words)

    def call(self, function: Api | EpApi, *arguments: Any) -> None:
        """Call a function that returns a status."""
        if status := self.plain(function, *arguments):
            message = self.plain(Api.GetErrorMessage, status, result=c_char_p)
            self.plain(Api.ReleaseStatus, status)
            raise ModelError(f"ONNX Runtime's {function.name}: {message.decode(errors='replace')}")

    def get(self, function: Api | EpApi, *arguments: Any) -> int:
        """Return the pointer, size, enumerator or flag that a function writes last."""
        found = c_size_t()
        self.call(function, *arguments, byref(found))
        return found.value

    def text(self, function: Api, owner: int) -> str:
        address = self.get(function, owner)
        return decoded(ctypes.string_at(address)) if address else ""

    def items(self, function: Api, owner: int) -> list[int]:
        """Call a function such as `Graph_GetNodes`. Its count comes from the one before it."""
        found = (c_size_t * self.get(Api(function - 1), owner))()
        if found:
            self.call(function, owner, found, len(found))
        return [*found]

    def config_entries(self, session_options: int) -> dict[str, str]:
        pairs = self.get(Api.GetSessionOptionsConfigEntries, session_options)
        keys, values, count = POINTER(c_char_p)(), POINTER(c_char_p)(), c_size_t()
        self.plain(Api.GetKeyValuePairs, pairs, byref(keys), byref(values), byref(count))
        entries = {decoded(keys[n]): decoded(values[n]) for n in range(count.value)}
        self.plain(Api.ReleaseKeyValuePairs, pairs)
        return entries

    def status(self, code: Code, message: str) -> int:
        """Return a new one, which ONNX Runtime will release."""
        return int(self.plain(Api.CreateStatus, int(code), message.encode(errors="replace")))


def decoded(text: bytes) -> str:
    return text.decode(errors="surrogateescape")
