"""The cache config that a trace's header, or a case of layouts.json, describes."""

from kvkeeper.v1 import config_pb2 as pb

STATE_KINDS = {"conv": pb.STATE_KIND_CONV, "temporal": pb.STATE_KIND_TEMPORAL}
# Latent attention has one shape, whatever the layout.
LAYOUT_FAMILIES = {"TRITON_MLA": "triton_attn"}


def config_from_header(header, rank=0):
    limits, parallel = header.get("limits", {}), header.get("cp", {})
    drafts = max((group.get("num_speculative_blocks", 0) for group in header["groups"]), default=0)
    return pb.CacheConfig(
        num_blocks=header["num_blocks"],
        max_requests=limits.get("max_num_reqs"),
        max_batch_tokens=limits.get("max_num_batched_tokens"),
        max_model_len=limits.get("max_model_len", 64),
        max_drafts=header.get("num_speculative_tokens", drafts),
        groups=[_group(group) for group in header["groups"]],
        context_parallel=pb.ContextParallel(
            decode_ranks=parallel.get("dcp_world_size"),
            prefill_ranks=parallel.get("pcp_world_size"),
            interleave=parallel.get("interleave"),
            rank=rank,
        ),
        layout=_layout(header),
    )


def _layout(header):
    if not (backend := header.get("backend")):
        return ""
    return f"{LAYOUT_FAMILIES.get(backend, backend)}_{header['layout']}".lower()


def _group(spec):
    group = pb.Group(
        layers=spec["layer_names"],
        block_size=spec["block_size"],
        page_bytes=spec["page_size_bytes"],
    )
    if spec["kind"] == "mamba":
        states = zip(spec["shapes"], spec["dtypes"], spec["state_kinds"], strict=True)
        for shape, dtype, kind in states:
            group.recurrent.states.add(shape=shape, dtype=dtype, kind=STATE_KINDS[kind])
    else:
        group.attention.CopyFrom(
            pb.Attention(
                num_kv_heads=spec["num_kv_heads"],
                head_size=spec["head_size"],
                dtype=spec["dtype"],
                window=spec["window"],
                kernel_block_size=spec["kernel_block_size"],
                latent=spec["kind"] == "mla",
            )
        )
    return group
