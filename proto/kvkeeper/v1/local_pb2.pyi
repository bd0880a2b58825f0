from kvkeeper.v1 import step_pb2 as _step_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Hello(_message.Message):
    __slots__ = ("ticket", "join", "no_deadline")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    NO_DEADLINE_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    join: _step_pb2.Join
    no_deadline: bool
    def __init__(self, ticket: _Optional[bytes] = ..., join: _Optional[_Union[_step_pb2.Join, _Mapping]] = ..., no_deadline: bool = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("refused", "device", "host_bytes", "device_bytes", "frames_host_bytes", "frames_device_bytes", "arena_offset", "frames_offset", "host_frame_stride", "frame_layout", "lease", "wants_pidfd")
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FRAMES_HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    FRAMES_DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ARENA_OFFSET_FIELD_NUMBER: _ClassVar[int]
    FRAMES_OFFSET_FIELD_NUMBER: _ClassVar[int]
    HOST_FRAME_STRIDE_FIELD_NUMBER: _ClassVar[int]
    FRAME_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    WANTS_PIDFD_FIELD_NUMBER: _ClassVar[int]
    refused: _step_pb2.StepRefused
    device: str
    host_bytes: int
    device_bytes: int
    frames_host_bytes: int
    frames_device_bytes: int
    arena_offset: int
    frames_offset: int
    host_frame_stride: int
    frame_layout: bytes
    lease: int
    wants_pidfd: bool
    def __init__(self, refused: _Optional[_Union[_step_pb2.StepRefused, _Mapping]] = ..., device: _Optional[str] = ..., host_bytes: _Optional[int] = ..., device_bytes: _Optional[int] = ..., frames_host_bytes: _Optional[int] = ..., frames_device_bytes: _Optional[int] = ..., arena_offset: _Optional[int] = ..., frames_offset: _Optional[int] = ..., host_frame_stride: _Optional[int] = ..., frame_layout: _Optional[bytes] = ..., lease: _Optional[int] = ..., wants_pidfd: bool = ...) -> None: ...

class Kernels(_message.Message):
    __slots__ = ("binaries", "tiles")
    BINARIES_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    binaries: _containers.RepeatedCompositeFieldContainer[KernelBinary]
    tiles: bytes
    def __init__(self, binaries: _Optional[_Iterable[_Union[KernelBinary, _Mapping]]] = ..., tiles: _Optional[bytes] = ...) -> None: ...

class KernelBinary(_message.Message):
    __slots__ = ("name", "cubin", "threads", "shared_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CUBIN_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int
    def __init__(self, name: _Optional[str] = ..., cubin: _Optional[bytes] = ..., threads: _Optional[int] = ..., shared_bytes: _Optional[int] = ...) -> None: ...
