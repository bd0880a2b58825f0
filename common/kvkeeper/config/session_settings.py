"""Which fields of a config belong to an engine's session, and do not change a block's bytes."""

from kvkeeper.v1.config_pb2 import CacheConfig


def without_session_settings(config: CacheConfig) -> CacheConfig:
    """A copy of a resolved config with only what its blocks depend on."""
    rest = CacheConfig()
    rest.CopyFrom(config)
    rest.max_requests = rest.max_batch_tokens = rest.max_model_len = rest.max_drafts = 0
    rest.ClearField("graph_sizes")
    rest.ClearField("micro_batching")
    for group in rest.groups:
        group.backend = ""
        if group.HasField("recurrent"):
            group.recurrent.chunk_size = 0
    return rest


def differences(ours: CacheConfig, theirs: CacheConfig) -> str:
    """The names of the fields that differ, for a message."""
    names = (field.name for field in CacheConfig.DESCRIPTOR.fields)
    return ", ".join(name for name in names if getattr(ours, name) != getattr(theirs, name))
