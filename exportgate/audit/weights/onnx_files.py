"""Opens an ONNX file's graph and leaves its tensors on disk, even those that are stored inline.

protobuf would copy every inline tensor into memory. So the file's wire format is walked first, and each large tensor is
replaced by a pointer to its bytes, as if it were external data that happens to lie in the same file.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from exportgate.audit.weights.raw_tensor import UNDECODABLE, RawTensor, map_file
from exportgate.core.arrays import Array

_DTYPES = {
    "DOUBLE": "f64",
    "FLOAT": "f32",
    "FLOAT16": "f16",
    "BFLOAT16": "bf16",
    "INT8": "i8",
    "UINT8": "u8",
    "INT4": "i4",
    "UINT4": "u4",
    "INT2": "i2",
    "UINT2": "u2",
}
# For each message in onnx.proto: the numbers of its fields that lead to tensors, and what each holds.
_FIELDS_LEADING_TO_TENSORS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "raw_data"},
}
# A field of up to this many bytes is left for protobuf to copy.
_LARGEST_COPIED_FIELD = 4096

# protobuf's wire types, which are the lowest bits of a field's tag.
_WIRE_TYPE_BITS = 3
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_WIDTH_BYTES = {1: 8, 5: 4}
# Each byte of a varint holds seven bits, and its top bit says that another follows.
_VARINT_BITS = 7
_VARINT_CONTINUES = 0x80
_LONGEST_VARINT = 10


class OnnxFiles:
    """Maps each file once, so that a tensor which several graphs share lies at one place in memory."""

    def __init__(self) -> None:
        self._maps_by_inode: dict[tuple[int, int], Array] = {}

    def graph(self, file: Path) -> Any:
        """Return the file's GraphProto, in which every large tensor is external."""
        content = self._map(file).data
        without_data = _with_pointers(content, 0, len(content), "model", file.name)
        return onnx.ModelProto.FromString(without_data).graph

    def tensor(self, name: str, proto: Any, folder: Path) -> RawTensor | None:
        """Return a view of a TensorProto's data, or None for a type that weights never have."""
        type_name = onnx.TensorProto.DataType.Name(proto.data_type)
        if type_name.startswith(("FLOAT8", "FLOAT4")):
            # The one byte stands in for its data, and keeps it from being taken for a mask of zeros and ones.
            return RawTensor(name, UNDECODABLE, tuple(proto.dims), np.full(1, 255, np.uint8))
        if type_name not in _DTYPES:
            return None
        dtype = _DTYPES[type_name]
        if proto.data_location != onnx.TensorProto.EXTERNAL:
            raw = proto.raw_data or onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(proto)).raw_data
            return RawTensor.from_bytes(name, dtype, proto.dims, np.frombuffer(raw, np.uint8))
        external = {entry.key: entry.value for entry in proto.external_data}
        location = Path(external["location"])
        if location.is_absolute() or ".." in location.parts:
            raise ValueError("its weights are outside its folder")
        content = self._map(folder / location)
        return RawTensor.from_bytes(name, dtype, proto.dims, content, int(external.get("offset", 0)))

    def _map(self, file: Path) -> Array:
        status = file.stat()
        inode = (status.st_dev, status.st_ino)
        if inode not in self._maps_by_inode:
            self._maps_by_inode[inode] = map_file(file)
        return self._maps_by_inode[inode]


@dataclass(frozen=True)
class _WireField:
    """One field of a protobuf message, with the offsets in the file of its tag, of its value and of its end."""

    number: int
    start: int
    value_start: int
    end: int


def _with_pointers(content: memoryview, start: int, end: int, message: str, file_name: str) -> bytes:
    """Return the bytes of one message, with each large inline tensor in it turned into an external one."""
    fields = []
    pointers = []
    for field in _wire_fields(content, start, end):
        inner = _FIELDS_LEADING_TO_TENSORS[message].get(field.number)
        if inner is None or field.end - field.value_start <= _LARGEST_COPIED_FIELD:
            fields.append(bytes(content[field.start : field.end]))
        elif inner == "raw_data":
            pointers.append(_pointer(file_name, field.value_start))
        else:
            value = _with_pointers(content, field.value_start, field.end, inner, file_name)
            tag = (field.number << _WIRE_TYPE_BITS) | _LENGTH_DELIMITED
            fields.append(_encode_varint(tag) + _encode_varint(len(value)) + value)
    # A later field overrides an earlier one, so the pointer must come after the tensor's own data_location.
    return b"".join(fields + pointers)


def _pointer(file_name: str, offset: int) -> bytes:
    """Return the fields of a TensorProto which say that its data lie at this offset of this file."""
    pointer = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    pointer.external_data.add(key="location", value=file_name)
    pointer.external_data.add(key="offset", value=str(offset))
    return bytes(pointer.SerializeToString())


def _wire_fields(content: memoryview, start: int, end: int) -> Iterator[_WireField]:
    """Yield the fields of the message between two offsets."""
    while start < end:
        tag, value_start = _decode_varint(content, start)
        number, wire_type = divmod(tag, 2**_WIRE_TYPE_BITS)
        if wire_type == _VARINT:
            _, field_end = _decode_varint(content, value_start)
        elif wire_type == _LENGTH_DELIMITED:
            length, value_start = _decode_varint(content, value_start)
            field_end = value_start + length
        else:
            field_end = value_start + _FIXED_WIDTH_BYTES[wire_type]
        if field_end > end:
            raise ValueError("it is cut short")
        yield _WireField(number, start, value_start, field_end)
        start = field_end


def _decode_varint(content: memoryview, start: int) -> tuple[int, int]:
    """Return the integer at an offset, and the offset after it."""
    value = 0
    for index, byte in enumerate(content[start : start + _LONGEST_VARINT]):
        value |= (byte & ~_VARINT_CONTINUES) << (_VARINT_BITS * index)
        if not byte & _VARINT_CONTINUES:
            return value, start + index + 1
    raise ValueError("it is cut short")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= _VARINT_CONTINUES:
        value, lowest_bits = divmod(value, 2**_VARINT_BITS)
        encoded.append(lowest_bits | _VARINT_CONTINUES)
    encoded.append(value)
    return bytes(encoded)
