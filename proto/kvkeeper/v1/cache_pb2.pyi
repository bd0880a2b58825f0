from kvkeeper.v1 import config_pb2 as _config_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BlockUse(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BLOCK_USE_UNSPECIFIED: _ClassVar[BlockUse]
    BLOCK_USE_CACHED: _ClassVar[BlockUse]
    BLOCK_USE_LIVE: _ClassVar[BlockUse]
BLOCK_USE_UNSPECIFIED: BlockUse
BLOCK_USE_CACHED: BlockUse
BLOCK_USE_LIVE: BlockUse

class Header(_message.Message):
    __slots__ = ("incarnation", "epoch", "index_generation")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    INDEX_GENERATION_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    epoch: int
    index_generation: int
    def __init__(self, incarnation: _Optional[int] = ..., epoch: _Optional[int] = ..., index_generation: _Optional[int] = ...) -> None: ...

class Cache(_message.Message):
    __slots__ = ("name", "config", "status")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    name: str
    config: _config_pb2.CacheConfig
    status: CacheStatus
    def __init__(self, name: _Optional[str] = ..., config: _Optional[_Union[_config_pb2.CacheConfig, _Mapping]] = ..., status: _Optional[_Union[CacheStatus, _Mapping]] = ...) -> None: ...

class CacheStatus(_message.Message):
    __slots__ = ("header", "device", "memory_bytes", "live_requests", "blocks_in_use", "blocks_indexed", "occupancy", "queued_steps", "next_step", "workers", "has_scheduler", "waiting_for")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIVE_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_IN_USE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_INDEXED_FIELD_NUMBER: _ClassVar[int]
    OCCUPANCY_FIELD_NUMBER: _ClassVar[int]
    QUEUED_STEPS_FIELD_NUMBER: _ClassVar[int]
    NEXT_STEP_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    HAS_SCHEDULER_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    header: Header
    device: str
    memory_bytes: int
    live_requests: int
    blocks_in_use: int
    blocks_indexed: int
    occupancy: bytes
    queued_steps: int
    next_step: int
    workers: int
    has_scheduler: bool
    waiting_for: str
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., device: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., live_requests: _Optional[int] = ..., blocks_in_use: _Optional[int] = ..., blocks_indexed: _Optional[int] = ..., occupancy: _Optional[bytes] = ..., queued_steps: _Optional[int] = ..., next_step: _Optional[int] = ..., workers: _Optional[int] = ..., has_scheduler: bool = ..., waiting_for: _Optional[str] = ...) -> None: ...

class LocalSocket(_message.Message):
    __slots__ = ("path", "greeting")
    PATH_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    path: str
    greeting: bytes
    def __init__(self, path: _Optional[str] = ..., greeting: _Optional[bytes] = ...) -> None: ...

class LiveRequest(_message.Message):
    __slots__ = ("id", "row", "num_computed_tokens", "blocks")
    ID_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    NUM_COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    id: str
    row: int
    num_computed_tokens: int
    blocks: _containers.RepeatedCompositeFieldContainer[BlockList]
    def __init__(self, id: _Optional[str] = ..., row: _Optional[int] = ..., num_computed_tokens: _Optional[int] = ..., blocks: _Optional[_Iterable[_Union[BlockList, _Mapping]]] = ...) -> None: ...

class BlockList(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class IndexEntries(_message.Message):
    __slots__ = ("groups", "blocks", "num_tokens", "hashes")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedScalarFieldContainer[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    num_tokens: _containers.RepeatedScalarFieldContainer[int]
    hashes: bytes
    def __init__(self, groups: _Optional[_Iterable[int]] = ..., blocks: _Optional[_Iterable[int]] = ..., num_tokens: _Optional[_Iterable[int]] = ..., hashes: _Optional[bytes] = ...) -> None: ...

class CreateCacheRequest(_message.Message):
    __slots__ = ("name", "config")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    name: str
    config: _config_pb2.CacheConfig
    def __init__(self, name: _Optional[str] = ..., config: _Optional[_Union[_config_pb2.CacheConfig, _Mapping]] = ...) -> None: ...

class CreateCacheResponse(_message.Message):
    __slots__ = ("header", "cache", "created")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    header: Header
    cache: Cache
    created: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., cache: _Optional[_Union[Cache, _Mapping]] = ..., created: bool = ...) -> None: ...

class ConfigureCacheRequest(_message.Message):
    __slots__ = ("name", "config")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    name: str
    config: _config_pb2.CacheConfig
    def __init__(self, name: _Optional[str] = ..., config: _Optional[_Union[_config_pb2.CacheConfig, _Mapping]] = ...) -> None: ...

class ConfigureCacheResponse(_message.Message):
    __slots__ = ("header", "cache", "created")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    header: Header
    cache: Cache
    created: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., cache: _Optional[_Union[Cache, _Mapping]] = ..., created: bool = ...) -> None: ...

class GetCacheRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class GetCacheResponse(_message.Message):
    __slots__ = ("header", "cache")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    header: Header
    cache: Cache
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., cache: _Optional[_Union[Cache, _Mapping]] = ...) -> None: ...

class ListCachesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListCachesResponse(_message.Message):
    __slots__ = ("caches", "device", "free_bytes", "version")
    CACHES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    caches: _containers.RepeatedCompositeFieldContainer[Cache]
    device: str
    free_bytes: int
    version: str
    def __init__(self, caches: _Optional[_Iterable[_Union[Cache, _Mapping]]] = ..., device: _Optional[str] = ..., free_bytes: _Optional[int] = ..., version: _Optional[str] = ...) -> None: ...

class DeleteCacheRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteCacheResponse(_message.Message):
    __slots__ = ("header",)
    HEADER_FIELD_NUMBER: _ClassVar[int]
    header: Header
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ...) -> None: ...

class AttachWorkerRequest(_message.Message):
    __slots__ = ("cache", "model_fingerprint")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    cache: str
    model_fingerprint: str
    def __init__(self, cache: _Optional[str] = ..., model_fingerprint: _Optional[str] = ...) -> None: ...

class AttachWorkerResponse(_message.Message):
    __slots__ = ("header", "config", "socket", "ticket")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    header: Header
    config: _config_pb2.CacheConfig
    socket: LocalSocket
    ticket: bytes
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., config: _Optional[_Union[_config_pb2.CacheConfig, _Mapping]] = ..., socket: _Optional[_Union[LocalSocket, _Mapping]] = ..., ticket: _Optional[bytes] = ...) -> None: ...

class ListRequestsRequest(_message.Message):
    __slots__ = ("cache",)
    CACHE_FIELD_NUMBER: _ClassVar[int]
    cache: str
    def __init__(self, cache: _Optional[str] = ...) -> None: ...

class ListRequestsResponse(_message.Message):
    __slots__ = ("header", "requests")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    header: Header
    requests: _containers.RepeatedCompositeFieldContainer[LiveRequest]
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., requests: _Optional[_Iterable[_Union[LiveRequest, _Mapping]]] = ...) -> None: ...

class ReadIndexRequest(_message.Message):
    __slots__ = ("cache", "since_revision", "incarnation")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    SINCE_REVISION_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    cache: str
    since_revision: int
    incarnation: int
    def __init__(self, cache: _Optional[str] = ..., since_revision: _Optional[int] = ..., incarnation: _Optional[int] = ...) -> None: ...

class ReadIndexResponse(_message.Message):
    __slots__ = ("header", "entries", "revision", "only_changes", "changed_blocks")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ONLY_CHANGES_FIELD_NUMBER: _ClassVar[int]
    CHANGED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    header: Header
    entries: IndexEntries
    revision: int
    only_changes: bool
    changed_blocks: BlockList
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., entries: _Optional[_Union[IndexEntries, _Mapping]] = ..., revision: _Optional[int] = ..., only_changes: bool = ..., changed_blocks: _Optional[_Union[BlockList, _Mapping]] = ...) -> None: ...

class LookupIndexRequest(_message.Message):
    __slots__ = ("cache", "group", "hashes")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    cache: str
    group: int
    hashes: bytes
    def __init__(self, cache: _Optional[str] = ..., group: _Optional[int] = ..., hashes: _Optional[bytes] = ...) -> None: ...

class LookupIndexResponse(_message.Message):
    __slots__ = ("header", "blocks")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    header: Header
    blocks: BlockList
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., blocks: _Optional[_Union[BlockList, _Mapping]] = ...) -> None: ...

class DropIndexRequest(_message.Message):
    __slots__ = ("cache",)
    CACHE_FIELD_NUMBER: _ClassVar[int]
    cache: str
    def __init__(self, cache: _Optional[str] = ...) -> None: ...

class DropIndexResponse(_message.Message):
    __slots__ = ("header",)
    HEADER_FIELD_NUMBER: _ClassVar[int]
    header: Header
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ...) -> None: ...
