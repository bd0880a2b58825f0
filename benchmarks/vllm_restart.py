"""vLLM with and without kvkeeper: host time per step, and time to first token after a SIGKILL.

make .venv-vllm/installed && . tests/vllm/env.sh && .venv-vllm/bin/python -m benchmarks.vllm_restart
"""

import contextlib
import itertools
import statistics
import tempfile
import time
from unittest.mock import patch

from triton.runtime.jit import KernelInterface
from vllm import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from kvkeeper.demo.server_process import ServerProcess
from tests.vllm import models
from tests.vllm.engines import engine, prompt_of
from tests.vllm.serving import VllmServe

PROMPT_TOKENS = 2000
BATCHES = 1, 32, 256
STEPS = 300


class _MetadataIsReady(Exception):
    pass


def host_times(model, keeper, cache):
    """Median seconds in the runner per decode step, up to ready attention metadata."""
    flags = {"max_num_seqs": max(BATCHES), "max_num_batched_tokens": 8192, "max_model_len": 1024}
    with engine(model, keeper, cache, kv_cache_memory_bytes=1 << 30, **flags) as llm:
        core = llm.llm_engine.engine_core.engine_core
        runner = core.model_executor.driver_worker.worker.model_runner
        prepare, ids = runner.model_state.prepare_attn, itertools.count()

        def prepare_and_stop(*args, **kwargs):
            prepare(*args, **kwargs)
            if keeper:
                runner.kvkeeper.finish()
            raise _MetadataIsReady

        def step():
            output, began = core.scheduler.schedule(), time.perf_counter()
            with contextlib.suppress(_MetadataIsReady):
                runner.execute_model(output)
            took, running = time.perf_counter() - began, list(output.num_scheduled_tokens)
            requests = map(core.scheduler.requests.get, running)
            samples = [[] if request.is_prefill_chunk else [3] for request in requests]
            core.scheduler.update_from_output(output, ModelRunnerOutput(running, samples))
            return took

        runner.model_state.prepare_attn = prepare_and_stop
        params = SamplingParams(max_tokens=STEPS, ignore_eos=True)
        with patch.object(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None):
            for size in BATCHES:
                for id_ in itertools.islice(ids, size):
                    prompt, hasher = prompt_of(100 + id_, seed=id_), core.request_block_hasher
                    core.scheduler.add_request(
                        Request(str(id_), prompt, params, None, block_hasher=hasher)
                    )
                yield statistics.median([step() for _ in range(STEPS + 20)][20:STEPS])


def first_token_after_restart(keepers):
    """Seconds to the first token of a prompt that the killed engine had seen, and its hit."""
    flags = "--max-model-len=2048", "--block-size=32", "--kv-cache-memory-bytes=256M"
    prompt = prompt_of(PROMPT_TOKENS, seed=0)
    for _ in range(2):
        with VllmServe(models.SMOLLM, *flags, "--max-num-seqs=4", keepers=keepers) as vllm:
            began = time.perf_counter()
            usage = vllm.complete(prompt, 1).usage
            took = time.perf_counter() - began
    return took, usage.prompt_tokens_details.cached_tokens


def main():
    lines = [f"{'':44}{'vLLM':>10}{'on kvkeeper':>14}"]
    with ServerProcess("--device", "cpu") as keeper, tempfile.TemporaryDirectory() as folder:
        for name, write in (("dense", models.write_dense), ("hybrid", models.write_hybrid)):
            model = write(f"{folder}/{name}")
            sides = [list(host_times(model, side, name)) for side in (None, keeper)]
            for size, alone, kept in zip(BATCHES, *sides, strict=True):
                title = f"host µs per step, {name}, {size} requests"
                lines.append(f"{title:44}{alone * 1e6:10.0f}{kept * 1e6:14.0f}")
        (alone, missed), (kept, hit) = map(first_token_after_restart, ([], [keeper.address]))
    lines.append(f"{'seconds to first token after a restart':44}{alone:10.2f}{kept:14.2f}")
    lines.append(f"{f'cached tokens of {PROMPT_TOKENS}':44}{missed:10}{hit:14}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
