import pytest

from kvkeeper.client import EpochEnded, IndexEntry
from tests.harness import attention, config
from tests.wire import PATIENCE

DENSE = config(attention(), max_drafts=2)


def entry(block, tokens, group=0):
    return IndexEntry(group, block, tokens, b"%32d" % tokens)


def ending(pending):
    with pytest.raises(EpochEnded) as ended:
        pending.result(PATIENCE)
    return ended.value
