"""Twins of the step messages that are the same on the wire, and cheaper in Python.

A packed `repeated sfixed32` is encoded exactly like `bytes` of little-endian int32, and a nested
message exactly like `bytes` of its encoding. So a column can be set without a call per element,
and a step passed on without being parsed.
"""

import struct
from collections.abc import Collection
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from kvkeeper.v1 import step_pb2
from kvkeeper.v1.errors import InvalidArgument


def _twin(original: Descriptor, as_bytes: FieldDescriptorProto.Type.ValueType) -> Any:
    file = FileDescriptorProto(name=f"{original.name}.proto", syntax="proto3")
    message = file.message_type.add()
    original.CopyToProto(message)
    for field in message.field:
        if field.type == as_bytes:
            field.type, field.label = field.TYPE_BYTES, field.LABEL_OPTIONAL
            field.ClearField("type_name")
    twin = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(twin.message_types_by_name[original.name])


PackedStep = _twin(step_pb2.Step.DESCRIPTOR, FieldDescriptorProto.TYPE_SFIXED32)
"""For writing only: other encoders may send a column in pieces."""

Envelope = _twin(step_pb2.StreamStepsRequest.DESCRIPTOR, FieldDescriptorProto.TYPE_MESSAGE)


def pack(field: str, values: Collection[int]) -> bytes:
    """A column as `PackedStep` takes it. `field` names it in an error."""
    try:
        return struct.pack(f"<{len(values)}i", *values)
    except struct.error as error:
        raise InvalidArgument(f"{field}: every value must be a 32-bit integer ({error})") from None
