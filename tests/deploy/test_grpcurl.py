"""A client that has never seen the .proto files."""

import json
import re

import pytest

from tests.deploy.programs import run
from tests.docs.pages import current_pages, examples, released_pages


def test_grpcurl_creates_a_cache_and_sends_a_step_by_reflection_alone(server, client):
    def call(method, request):
        return json.loads(
            run("grpcurl", "-plaintext", "-d", json.dumps(request), server.address, method)
        )

    assert "kvkeeper.v1.StepService" in run("grpcurl", "-plaintext", server.address, "list")
    assert call("grpc.health.v1.Health/Check", {}) == {"status": "SERVING"}
    attention = {"num_kv_heads": 1, "head_size": 4, "dtype": "float32"}
    config = {
        "num_blocks": 8,
        "max_requests": 2,
        "max_batch_tokens": 32,
        "max_model_len": 32,
        "groups": [{"layers": ["attn"], "block_size": 16, "attention": attention}],
    }
    assert call("kvkeeper.v1.CacheService/CreateCache", {"name": "c", "config": config})["created"]
    step = {
        "admitted_ids": ["a"],
        "admitted_rows": [0],
        "rows": [0],
        "num_tokens": [3],
        "appended_rows": [0],
        "appended_counts": [1],
        "appended_blocks": [5],
    }
    answer = call("kvkeeper.v1.StepService/RunStep", {"cache": "c", "step": step})
    assert "a worker to attach" in answer["waiting"].values()

    with client.worker("c") as worker:
        frame = worker.next_frame(timeout=10)
        assert frame.positions.tolist() == [0, 1, 2]
        frame.done()
        again = {"cache": "c", "step": step | {"number": 1}}
        assert call("kvkeeper.v1.StepService/RunStep", again)["done"] == {"number": "1"}
    client.delete_cache("c")


@pytest.mark.parametrize("read_pages", [current_pages, released_pages])
def test_the_commands_of_the_api_page_run(server, client, read_pages):
    (commands,) = examples(read_pages()["docs/api.md"], "sh")
    script, replaced = re.subn(r"127\.0\.0\.1:7411", server.address, commands)
    assert replaced == commands.count("grpcurl")
    assert "waiting" in run("bash", "-e", "-c", script)
    (request,) = client.requests("c")
    assert request.id == "r"
    client.delete_cache("c")
