"""A model with real weights, from transformers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import transformers

from kvkeeper.demo.model import Job
from kvkeeper.integrations.transformers import FrameModel
from kvkeeper.v1.errors import NotFound

if TYPE_CHECKING:
    from kvkeeper.client.worker.worker import Worker
    from kvkeeper.demo.model import Forward

_PREAMBLE = (
    "You answer questions for curious people who are short of time. Use plain words, get to the "
    "point at once, and never write more than one sentence."
)
_QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue?",
    "What does a cache do in a computer?",
    "Who wrote Romeo and Juliet?",
    "What do bees make?",
    "Which planet is the largest?",
)


class Pretrained:
    reference = "transformers' generate"

    def __init__(self, name: str, answer_tokens: int) -> None:
        self._answer_tokens = answer_tokens
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
            # In 16 bits, rounding alone changes tokens from one batch size to another.
            self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32
            )
        except (OSError, ValueError) as error:
            raise NotFound(f"cannot load {name!r}: {' '.join(str(error).split())}") from None
        # Plain greedy decoding, whatever the model recommends.
        self._model.generation_config = transformers.GenerationConfig()

    def bind(self, worker: Worker, all_reduce: Callable[[torch.Tensor], torch.Tensor]) -> Forward:
        return FrameModel(self._model.to(worker.device), worker)

    def jobs(self) -> list[Job]:
        stop = [self._tokenizer.eos_token_id]
        return [Job(text, self._prompt(text), self._answer_tokens, stop) for text in _QUESTIONS]

    def _prompt(self, question: str) -> list[int]:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            return list(tokenizer(f"{_PREAMBLE}\nQuestion: {question}\nAnswer:").input_ids)
        chat = [{"role": "system", "content": _PREAMBLE}, {"role": "user", "content": question}]
        return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids)

    def expected(self, jobs: Sequence[Job]) -> list[list[int]]:
        tokenizer, end = self._tokenizer, self._tokenizer.eos_token_id
        tokenizer.pad_token_id = end
        prompts = {"input_ids": [job.prompt for job in jobs]}
        batch = tokenizer.pad(prompts, padding_side="left", return_tensors="pt")
        generated = self._model.generate(
            **batch, max_new_tokens=self._answer_tokens, eos_token_id=end, pad_token_id=end
        )
        outputs = generated[:, batch.input_ids.shape[1] :].tolist()
        return [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in outputs]

    def transcript(self, jobs: Sequence[Job]) -> list[tuple[str, str]]:
        decode = self._tokenizer.decode
        return [(job.id, decode(job.output, skip_special_tokens=True)) for job in jobs]
