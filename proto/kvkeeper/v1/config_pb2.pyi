from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StateKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATE_KIND_UNSPECIFIED: _ClassVar[StateKind]
    STATE_KIND_TEMPORAL: _ClassVar[StateKind]
    STATE_KIND_CONV: _ClassVar[StateKind]
    STATE_KIND_CONV_TRANSPOSED: _ClassVar[StateKind]

class StateMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATE_MODE_UNSPECIFIED: _ClassVar[StateMode]
    STATE_MODE_ALIGNED: _ClassVar[StateMode]
    STATE_MODE_PER_REQUEST: _ClassVar[StateMode]
    STATE_MODE_EXTERNAL: _ClassVar[StateMode]
STATE_KIND_UNSPECIFIED: StateKind
STATE_KIND_TEMPORAL: StateKind
STATE_KIND_CONV: StateKind
STATE_KIND_CONV_TRANSPOSED: StateKind
STATE_MODE_UNSPECIFIED: StateMode
STATE_MODE_ALIGNED: StateMode
STATE_MODE_PER_REQUEST: StateMode
STATE_MODE_EXTERNAL: StateMode

class CacheConfig(_message.Message):
    __slots__ = ("num_blocks", "max_requests", "max_batch_tokens", "max_model_len", "max_drafts", "groups", "model_fingerprint", "graph_sizes", "context_parallel", "micro_batching", "layout", "arena_bytes")
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    GRAPH_SIZES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCHING_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    ARENA_BYTES_FIELD_NUMBER: _ClassVar[int]
    num_blocks: int
    max_requests: int
    max_batch_tokens: int
    max_model_len: int
    max_drafts: int
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    model_fingerprint: str
    graph_sizes: _containers.RepeatedScalarFieldContainer[int]
    context_parallel: ContextParallel
    micro_batching: MicroBatching
    layout: str
    arena_bytes: int
    def __init__(self, num_blocks: _Optional[int] = ..., max_requests: _Optional[int] = ..., max_batch_tokens: _Optional[int] = ..., max_model_len: _Optional[int] = ..., max_drafts: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., model_fingerprint: _Optional[str] = ..., graph_sizes: _Optional[_Iterable[int]] = ..., context_parallel: _Optional[_Union[ContextParallel, _Mapping]] = ..., micro_batching: _Optional[_Union[MicroBatching, _Mapping]] = ..., layout: _Optional[str] = ..., arena_bytes: _Optional[int] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("layers", "block_size", "attention", "recurrent", "backend", "borrowers", "views", "page_bytes")
    class BorrowersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    RECURRENT_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    BORROWERS_FIELD_NUMBER: _ClassVar[int]
    VIEWS_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    layers: _containers.RepeatedScalarFieldContainer[str]
    block_size: int
    attention: Attention
    recurrent: Recurrent
    backend: str
    borrowers: _containers.ScalarMap[str, str]
    views: _containers.RepeatedCompositeFieldContainer[View]
    page_bytes: int
    def __init__(self, layers: _Optional[_Iterable[str]] = ..., block_size: _Optional[int] = ..., attention: _Optional[_Union[Attention, _Mapping]] = ..., recurrent: _Optional[_Union[Recurrent, _Mapping]] = ..., backend: _Optional[str] = ..., borrowers: _Optional[_Mapping[str, str]] = ..., views: _Optional[_Iterable[_Union[View, _Mapping]]] = ..., page_bytes: _Optional[int] = ...) -> None: ...

class Attention(_message.Message):
    __slots__ = ("num_kv_heads", "head_size", "dtype", "window", "kernel_block_size", "latent")
    NUM_KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    HEAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    KERNEL_BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    LATENT_FIELD_NUMBER: _ClassVar[int]
    num_kv_heads: int
    head_size: int
    dtype: str
    window: int
    kernel_block_size: int
    latent: bool
    def __init__(self, num_kv_heads: _Optional[int] = ..., head_size: _Optional[int] = ..., dtype: _Optional[str] = ..., window: _Optional[int] = ..., kernel_block_size: _Optional[int] = ..., latent: bool = ...) -> None: ...

class Recurrent(_message.Message):
    __slots__ = ("states", "mode", "chunk_size")
    STATES_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_SIZE_FIELD_NUMBER: _ClassVar[int]
    states: _containers.RepeatedCompositeFieldContainer[State]
    mode: StateMode
    chunk_size: int
    def __init__(self, states: _Optional[_Iterable[_Union[State, _Mapping]]] = ..., mode: _Optional[_Union[StateMode, str]] = ..., chunk_size: _Optional[int] = ...) -> None: ...

class State(_message.Message):
    __slots__ = ("shape", "dtype", "kind")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    kind: StateKind
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., kind: _Optional[_Union[StateKind, str]] = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("dtype", "shape", "strides", "offset", "block_axis")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    BLOCK_AXIS_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    offset: int
    block_axis: int
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., block_axis: _Optional[int] = ...) -> None: ...

class ContextParallel(_message.Message):
    __slots__ = ("decode_ranks", "prefill_ranks", "rank", "interleave")
    DECODE_RANKS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_RANKS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    INTERLEAVE_FIELD_NUMBER: _ClassVar[int]
    decode_ranks: int
    prefill_ranks: int
    rank: int
    interleave: int
    def __init__(self, decode_ranks: _Optional[int] = ..., prefill_ranks: _Optional[int] = ..., rank: _Optional[int] = ..., interleave: _Optional[int] = ...) -> None: ...

class MicroBatching(_message.Message):
    __slots__ = ("parts", "decode_threshold", "prefill_threshold")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    DECODE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    PREFILL_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    parts: int
    decode_threshold: int
    prefill_threshold: int
    def __init__(self, parts: _Optional[int] = ..., decode_threshold: _Optional[int] = ..., prefill_threshold: _Optional[int] = ...) -> None: ...
