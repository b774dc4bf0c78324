"""An ONNX file's graph, with its tensors left on disk, even those that are stored inline."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from exportgate.audit.weights.matrix import Tensor, mapped
from exportgate.core.arrays import Array

_KINDS = {"DOUBLE": "f64", "FLOAT": "f32", "FLOAT16": "f16", "BFLOAT16": "bf16", "INT8": "i8", "UINT8": "u8"}
_KINDS |= {"INT4": "i4", "UINT4": "u4", "INT2": "i2", "UINT2": "u2"}
# The fields of each protobuf message that lead to tensors.
_LEADS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "raw_data"},
}
_SMALL = 4096


class OnnxFiles:
    """Each file is mapped once, so tensors that several graphs share have one address."""

    def __init__(self) -> None:
        self._maps: dict[tuple[int, int], Array] = {}

    def graph(self, file: Path) -> Any:
        content = self._map(file).data
        return onnx.ModelProto.FromString(_without_data(content, 0, len(content), "model", file.name)).graph

    def tensor(self, name: str, proto: Any, folder: Path) -> Tensor | None:
        """None for types that weights never have."""
        type_name = onnx.TensorProto.DataType.Name(proto.data_type)
        if type_name.startswith(("FLOAT8", "FLOAT4")):
            return Tensor(name, "q", tuple(proto.dims), np.full(1, 255, np.uint8))
        if type_name not in _KINDS:
            return None
        if proto.data_location != onnx.TensorProto.EXTERNAL:
            raw = proto.raw_data or onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(proto)).raw_data
            return Tensor.at(name, _KINDS[type_name], proto.dims, np.frombuffer(raw, np.uint8))
        entry = {item.key: item.value for item in proto.external_data}
        location = Path(entry["location"])
        if location.is_absolute() or ".." in location.parts:
            raise ValueError("its weights are outside its folder")
        return Tensor.at(name, _KINDS[type_name], proto.dims, self._map(folder / location), int(entry.get("offset", 0)))

    def _map(self, file: Path) -> Array:
        status = file.stat()
        if (key := (status.st_dev, status.st_ino)) not in self._maps:
            self._maps[key] = mapped(file)
        return self._maps[key]


def _without_data(content: memoryview, start: int, end: int, message: str, location: str) -> bytes:
    """The message, with large inline tensors turned into external ones. protobuf would copy them all into memory."""
    parts = []
    for field, head, body, tail in _fields(content, start, end):
        inner = _LEADS[message].get(field) if tail - body > _SMALL else None
        if inner == "raw_data":
            pointer = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            pointer.external_data.add(key="location", value=location)
            pointer.external_data.add(key="offset", value=str(body))
            parts.append((True, pointer.SerializeToString()))
        elif inner:
            lean = _without_data(content, body, tail, inner, location)
            length = [len(lean) >> shift & 127 | 128 * (shift < 28) for shift in range(0, 35, 7)]
            parts.append((False, bytes([field << 3 | 2, *length]) + lean))
        else:
            parts.append((False, bytes(content[head:tail])))
    # The pointer goes last, since a later field overrides an earlier one.
    return b"".join(part for _, part in sorted(parts, key=lambda part: part[0]))


def _fields(content: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, where its value starts and where it ends."""
    while at < end:
        tag, body = _varint(content, at)
        if tag & 7 in (0, 2):
            length, body = _varint(content, body)
            tail = body + length * (tag & 7 == 2)
        else:
            tail = body + {1: 8, 5: 4}[tag & 7]
        if tail > end:
            raise ValueError("it is cut short")
        yield tag >> 3, at, body, tail
        at = tail


def _varint(content: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(content[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("it is cut short")
