import pytest

from kvkeeper.client import EpochEnded, IndexEntry
from tests.support.harness import attention, config
from tests.support.wire import TIMEOUT

DENSE = config(attention(), max_drafts=2)


def entry(block, tokens, group=0):
    return IndexEntry(group, block, tokens, b"%32d" % tokens)


def ending(pending):
    with pytest.raises(EpochEnded) as ended:
        pending.result(TIMEOUT)
    return ended.value
