"""The asyncio scheduler client."""

import asyncio
import contextlib
import os
import signal
import threading

import pytest

from kvkeeper.client import Client, EpochEnded, IndexEntry, LiveRequest, Step
from kvkeeper.config.limits import MAX_STEPS_AHEAD
from kvkeeper.v1.errors import Aborted, FailedPrecondition, InvalidArgument
from tests.support.harness import attention, config, eventually, new_request, status
from tests.support.subprocesses import stop
from tests.support.wire import TIMEOUT, Proxy


@pytest.fixture
def dense(rig):
    return rig(config(attention()))


@pytest.fixture(params=[True, False], ids=["local", "grpc"])
def play(request, dense, client):
    """Runs a coroutine function with a scheduler of the cache."""

    async def main(scenario, client):
        async with await client.async_scheduler(dense.name, local=request.param) as scheduler:
            await asyncio.wait_for(scenario(scheduler), TIMEOUT)

    return lambda scenario, client=client: asyncio.run(main(scenario, client))


async def serve(worker, count=1):
    """Answers each frame with its first position."""

    def loop():
        for _ in range(count):
            frame = worker.next_frame(TIMEOUT)
            frame.done(attachment=b"%d" % frame.positions[0])

    await asyncio.to_thread(loop)


def test_more_tasks_than_the_queue_takes_keep_their_order(dense, play):
    count, entry = 3 * MAX_STEPS_AHEAD, IndexEntry(0, 1, 16, bytes(32))

    async def scenario(scheduler):
        await scheduler.run(Step(admit={"a": 0}, blocks={"a": [[1, 2, 3]]}))
        runs = asyncio.gather(*(scheduler.run(Step({"a": 1})) for _ in range(count)))
        await serve(dense.worker, count)
        assert [int(result.attachment) for result in await runs] == list(range(count))
        await scheduler.run(Step(publish=[entry]))
        assert await scheduler.requests() == [LiveRequest("a", count, [[1, 2, 3]])]
        assert await scheduler.index() == [entry]

    play(scenario)


def test_a_wait_that_times_out_or_is_cancelled_leaves_the_step_pending(dense, play):
    async def scenario(scheduler):
        pending = await scheduler.submit(new_request("a", 3, [1]))
        with pytest.raises(TimeoutError, match="no answer yet"):
            await pending.result(0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pending.result(), 0.01)
        await serve(dense.worker)
        assert (await pending.result()).number == 1

    play(scenario)


def test_a_refusal_fails_the_steps_behind_it_and_takes_their_rows_back(play):
    async def scenario(scheduler):
        refused = await scheduler.submit(new_request("a", 17, [1]))
        behind = await scheduler.submit(Step(admit={"b": 0}))
        with pytest.raises(InvalidArgument, match="too few blocks"):
            await refused.result()
        with pytest.raises(Aborted):
            await behind.result()
        assert list(scheduler.live) == []
        assert (await scheduler.run(Step())).number == 1

    play(scenario)


def test_a_workers_failure_reaches_every_task_that_waits(dense, play):
    async def scenario(scheduler):
        await asyncio.gather(scheduler.run(new_request("a", 3, [1])), serve(dense.worker))
        steps = (scheduler.run(Step({"a": 1})) for _ in range(2))
        waits = asyncio.gather(*steps, scheduler.watch(), return_exceptions=True)
        await asyncio.to_thread(dense.worker.next_frame, TIMEOUT)
        dense.worker.close()
        for ended in await waits:
            assert isinstance(ended, EpochEnded)
            assert ended.safe_tokens == {"a": 3}
        await scheduler.run(Step(admit={"a": 3}))

    play(scenario)


def test_the_scheduler_can_end_the_epoch(play):
    async def scenario(scheduler):
        await scheduler.run(Step(admit={"a": 0}))
        assert (await scheduler.end_epoch("a new plan")).safe_tokens == {"a": 0}
        assert await scheduler.requests() == []
        assert (await scheduler.run(Step())).number == 2

    play(scenario)


def test_a_cut_link_mends_and_no_step_applies_twice(dense, server, play):
    async def scenario(scheduler):
        await scheduler.run(Step(admit={"a": 0}, blocks={"a": [[1]]}))
        for position in range(0, 8, 2):
            proxy.loses = "answers"
            pending = [await scheduler.submit(Step({"a": 1})) for _ in range(2)]
            await serve(dense.worker)
            proxy.cut()
            await serve(dense.worker)
            results = [await each.result() for each in pending]
            assert [int(result.attachment) for result in results] == [position, position + 1]

    with Proxy(server.folder) as proxy, Client(str(proxy.folder)) as client:
        play(scenario, client)


def test_a_fenced_scheduler_is_told_and_its_threads_end(dense, client, play):
    async def scenario(scheduler):
        await scheduler.run(Step())
        client.scheduler(dense.name).close()
        with pytest.raises(FailedPrecondition, match="another scheduler"):
            await scheduler.watch()

    before = set(threading.enumerate())
    play(scenario)
    eventually(lambda: set(threading.enumerate()) <= before)


async def fill_queue(scheduler):
    """Returns the first of the steps, which wait for a worker."""
    await scheduler.run(Step(admit={"a": 0}, blocks={"a": [[1, 2, 3]]}))
    pending = [await scheduler.submit(Step({"a": 1})) for _ in range(MAX_STEPS_AHEAD)]
    return pending[0]


def test_a_cancelled_submit_fails_the_steps_behind_it_and_no_other(dense, play):
    async def scenario(scheduler):
        await fill_queue(scheduler)
        runs = [asyncio.create_task(scheduler.run(Step({"a": 1}))) for _ in range(4)]
        await asyncio.sleep(0)
        runs[1].cancel()
        await serve(dense.worker, MAX_STEPS_AHEAD + 1)
        assert int((await runs[0]).attachment) == MAX_STEPS_AHEAD
        for behind in runs[2:]:
            with pytest.raises(Aborted, match="interrupted while the queue was full"):
                await behind
        assert (await scheduler.run(Step())).number == MAX_STEPS_AHEAD + 3

    play(scenario)


def test_steps_that_wait_for_room_fail_with_the_epoch_that_they_were_built_in(play):
    async def scenario(scheduler):
        first = asyncio.create_task((await fill_queue(scheduler)).result())
        runs = [asyncio.create_task(scheduler.run(Step(admit={id_: 0}))) for id_ in "bcd"]
        await scheduler.end_epoch("a new plan")
        for each in first, *runs:
            with pytest.raises(EpochEnded):
                await each
        assert await scheduler.requests() == []

    play(scenario)


@contextlib.contextmanager
def stalled(server):
    """If the loop blocks, a timer lets the server go on, and the test fails."""
    pid = server.process.pid
    timer = threading.Timer(TIMEOUT / 4, os.kill, [pid, signal.SIGCONT])
    stop(pid)
    timer.start()
    try:
        yield
        assert timer.is_alive(), "the loop has waited for the server"
    finally:
        timer.cancel()
        os.kill(pid, signal.SIGCONT)


def test_large_steps_for_a_stalled_server_leave_the_loop_free_and_arrive_whole(dense, server, play):
    attachments = [bytes([i]) * size for i, size in enumerate((1 << 20, 5, 1 << 21, 1 << 18, 5))]

    def echo():
        for _ in attachments:
            frame = dense.worker.next_frame(TIMEOUT)
            frame.done(attachment=frame.attachment)

    async def scenario(scheduler):
        await scheduler.run(Step(admit={"a": 0}, blocks={"a": [[1]]}))
        with stalled(server):
            pending = [await scheduler.submit(Step({"a": 1}, attachment=a)) for a in attachments]
        await asyncio.to_thread(echo)
        assert [(await each.result()).attachment for each in pending] == attachments

    play(scenario)


def test_calls_to_a_stalled_server_can_be_cancelled_and_the_loop_can_end(dense, server, play):
    async def scenario(scheduler):
        await scheduler.run(Step())
        stack.enter_context(stalled(server))
        calls = scheduler.index(), scheduler.requests(), scheduler.end_epoch("a new plan")
        large = scheduler.run(Step(attachment=bytes(1 << 21)))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*calls, large), 0.05)

    with contextlib.ExitStack() as stack:
        play(scenario)


def test_a_cancelled_opening_leaves_no_scheduler_behind(dense, server, client):
    async def main():
        with stalled(server), pytest.raises(TimeoutError):
            await asyncio.wait_for(client.async_scheduler(dense.name, local=False), 0.05)

    before = set(threading.enumerate())
    asyncio.run(main())
    with pytest.raises(FailedPrecondition, match="another scheduler"):
        dense.scheduler.watch(TIMEOUT)
    eventually(lambda: set(threading.enumerate()) <= before and not status(dense).has_scheduler)
