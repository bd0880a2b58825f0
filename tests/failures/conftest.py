import pytest

from kvkeeper.client import Client
from tests.failures.support import DENSE
from tests.support.harness import new_request
from tests.support.wire import Proxy


@pytest.fixture
def proxied(rig, server, local):
    """A rig whose scheduler goes through its `proxy`, and has admitted "a" with 3 tokens."""
    made = rig(DENSE)
    with Proxy(server.folder) as made.proxy, Client(str(made.proxy.folder)) as client:
        made.scheduler.close()
        with client.scheduler(made.name, local=local) as made.scheduler:
            made.run(new_request("a", 3, [1]))
            assert made.scheduler.is_local == local
            yield made
