"""What vLLM's model runner does differently once it serves from kvkeeper."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids

from kvkeeper.config.geometry import ceil_div
from kvkeeper.integrations.vllm.link import Link

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as Base
else:
    Base = object


class Runner(Base):  # type: ignore[misc]
    """A mixin whose methods override those of the platform's runner class."""

    kvkeeper: Link

    def execute_model(self, output: Any, *args: Any, dummy_run: bool = False, **kwargs: Any) -> Any:
        if not dummy_run:  # A dummy run writes only the null block.
            self._submit(output)
        return super().execute_model(output, *args, dummy_run=dummy_run, **kwargs)

    def _submit(self, output: Any) -> None:
        tokens = output.num_scheduled_tokens
        if output.total_num_scheduled_tokens != len(tokens):  # Else the sort changes nothing.
            tokens = {id_: tokens[id_] for id_ in sort_batch_req_ids(tokens, {}, 1)}
        self.kvkeeper.submit(output, tokens)
        # Otherwise the server builds the frame while vLLM prepares its inputs.
        if output.new_block_ids_to_zero or output.kv_cache_block_copies:
            self.kvkeeper.frame()

    def prepare_attn(self, batch: Any) -> tuple[tuple[Tensor, ...], Tensor]:
        # The buffers that vLLM's CUDA graphs have captured, filled with padding.
        tables = self.block_tables.get_dummy_block_tables(batch.num_reqs_after_padding)
        slots = self.block_tables.get_dummy_slot_mappings(batch.num_tokens_after_padding)
        frame = self.kvkeeper.frame()
        for index, ours in enumerate(frame.groups):
            width = ceil_div(frame.max_seq_len, ours.group.block_size)
            tables[index][: batch.num_reqs, :width] = ours.block_table[:, :width]
            if ours.group.HasField("attention"):
                slots[index, : batch.num_tokens] = ours.slot_mapping
        return tables, slots

    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        super().postprocess_sampled(*args, **kwargs)  # It ends with vLLM's last Mamba move.
        self.kvkeeper.finish()

    def pool(self) -> Any:
        output = super().pool()
        if output is not None:
            self.kvkeeper.finish()
        return output
