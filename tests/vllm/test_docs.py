"""The example of docs/vllm.md runs, as it is printed today and as it was released."""

import pytest
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from kvkeeper.client import Client
from tests.docs.pages import current_pages, released_pages, run_examples
from tests.vllm.simulation import Simulation


@pytest.mark.parametrize("read_pages", [current_pages, released_pages])
def test_driving_vllms_scheduler(keeper, dense, read_pages):
    simulation = Simulation(dense, ["full"])
    simulation.start(AsyncScheduler)
    simulation.add_request([1, 2, 3], max_tokens=1)
    with Client(keeper.address) as client:
        names = run_examples(
            read_pages()["docs/vllm.md"],
            client=client,
            kv_cache_config=simulation.kv_cache_config,
            vllm_config=simulation.config,
            vllm_scheduler=simulation.scheduler,
        )
        with names["scheduler"], client.worker("mine") as worker:
            frame = worker.next_frame(timeout=30)
            assert frame.positions.tolist() == [0, 1, 2]
            frame.done()
            names["pending"].result()
        client.delete_cache("mine")
