"""Randomly initialised models of several architectures, for transformers and as GGUF files."""

import json

import gguf
import numpy as np
import torch
import transformers

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CONFIGS = {
    "llama": SIZES | {"max_position_embeddings": 2048},
    "mistral": SIZES | {"sliding_window": 4},
    "gemma2": SIZES | {"sliding_window": 4, "head_dim": 8},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 48},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def build(kind, vocab_size=64, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=vocab_size,
        initializer_range=0.3,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=2,
        **CONFIGS[kind],
    )
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def uncached(model):
    return lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0, -1]


def _write(path, architecture, config, tokenizer, describe, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(getattr(config, "max_position_embeddings", 2048))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    describe(writer)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    special = set(tokenizer.added_tokens_decoder)
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL
            for token in range(len(tokenizer))
        ]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _renamed(model, architecture):
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    return {
        names.get_name(name, (".weight", ".bias")): tensor.numpy()
        for name, tensor in model.state_dict().items()
    }


def write_llama_gguf(model, tokenizer, path, describe_more=None, more_tensors=None):
    config = model.config

    def describe(writer):
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        if describe_more:
            describe_more(writer)

    tensors = _renamed(model, gguf.MODEL_ARCH.LLAMA) | (more_tensors or {})
    if config.tie_word_embeddings:
        del tensors["output.weight"]
    for name, tensor in tensors.items():
        if "attn_q" in name or "attn_k" in name:
            # llama.cpp rotates neighbours within a head, and transformers its two halves.
            halves = tensor.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            tensors[name] = halves.swapaxes(1, 2).reshape(tensor.shape)
    return _write(path, "llama", config, tokenizer, describe, tensors)


def write_mamba_gguf(model, tokenizer, path):
    def describe(writer):
        config = model.config
        writer.add_feed_forward_length(0)
        writer.add_head_count(0)
        writer.add_ssm_conv_kernel(config.conv_kernel)
        writer.add_ssm_inner_size(config.intermediate_size)
        writer.add_ssm_state_size(config.state_size)
        writer.add_ssm_time_step_rank(config.time_step_rank)
        writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)

    tensors = _renamed(model, gguf.MODEL_ARCH.MAMBA)
    tensors = {
        name: -np.exp(tensor) if name.endswith("ssm_a") else tensor.squeeze()
        for name, tensor in tensors.items()
    }
    return _write(path, "mamba", model.config, tokenizer, describe, tensors)
