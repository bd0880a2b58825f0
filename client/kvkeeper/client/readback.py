"""Reads what a cache remembers."""

from collections.abc import Sequence

from kvkeeper.client.step import Index, IndexEntry, LiveRequest
from kvkeeper.client.transport.endpoint import Endpoint
from kvkeeper.config.limits import HASH_BYTES
from kvkeeper.v1.cache_pb2 import ListRequestsRequest, ReadIndexRequest


def requests(endpoint: Endpoint, cache: str) -> list[LiveRequest]:
    with endpoint.errors():
        response = endpoint.caches.ListRequests(ListRequestsRequest(cache=cache))
    return [
        LiveRequest(each.id, each.num_computed_tokens, [list(blocks.ids) for blocks in each.blocks])
        for each in response.requests
    ]


def index(endpoint: Endpoint, cache: str) -> Index:
    entries: list[IndexEntry] = []
    with endpoint.errors():
        for response in endpoint.index.ReadIndex(ReadIndexRequest(cache=cache)):
            columns, joined = response.entries, response.entries.hashes
            hashes = (joined[at : at + HASH_BYTES] for at in range(0, len(joined), HASH_BYTES))
            entries += map(IndexEntry, columns.groups, columns.blocks, columns.num_tokens, hashes)
    header = response.header  # Even an empty index is one message.
    return Index(entries, header.index_generation, endpoint.generations.note(header))


def shared_entries(indexes: Sequence[Sequence[IndexEntry]]) -> list[IndexEntry]:
    """The entries that every rank has: they may have stopped at different steps."""
    shared = set(indexes[0]).intersection(*indexes[1:])
    return [entry for entry in indexes[0] if entry in shared]
