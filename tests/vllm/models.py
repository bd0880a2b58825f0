"""The models under test: a real dense one, and tiny random ones that are written on the spot."""

import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 512

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    # Large weights make every token depend on the whole context, so a spoilt block shows.
    "initializer_range": 0.3,
    "dtype": "float32",
}


def _write(config, folder, seed):
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def write_dense(folder, seed=0):
    return _write(transformers.LlamaConfig(num_hidden_layers=2, **_SIZES), folder, seed)


def write_hybrid(folder, seed=0):
    """Two Mamba2 groups and an attention group, in blocks of 32 tokens."""
    config = transformers.GraniteMoeHybridConfig(
        num_hidden_layers=3,
        layer_types=["mamba", "attention", "mamba"],
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=64,
        position_embedding_type="rope",
        attention_multiplier=0.1,
        mamba_n_heads=4,
        mamba_d_state=16,
        mamba_chunk_size=16,
        **_SIZES,
    )
    return _write(config, folder, seed)
