"""Randomly initialised models of several architectures, for transformers and as GGUF files."""

import json
import runpy
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

# Whether this release of transformers lets a hybrid model roll back.
RECORDS_STATES = hasattr(transformers.Cache, "get_recurrent_states_to_keep")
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


def build(kind, vocab_size=64, attn_implementation=None, **fields):
    torch.manual_seed(0)
    options = {"attn_implementation": attn_implementation} if attn_implementation else {}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=vocab_size,
        initializer_range=0.3,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=2,
        **CONFIGS[kind] | fields,
    )
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


# The value that each field of a config gets, under the names that architectures have for it.
_SMALL = {
    64: "vocab_size vocab_size_per_layer_input intermediate_size ffn_dim d_ff n_inner dff "
    "ffn_hidden_size decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp d_inner mamba_d_ssm "
    "dense_intermediate_size unpadded_vocab_size",
    32: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size d_embed",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank "
    "mamba_d_head mamba_head_dim mamba_chunk_size chunk_size index_head_dim o_lora_rank",
    8: "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim d_head kv_channels global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size "
    "ssm_state_size hidden_size_per_layer_input swa_head_dim swa_v_head_dim",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads rotary_dim "
    "num_encoder_layers num_decoder_layers num_decoder_attention_heads index_n_heads "
    "num_encoder_attention_heads swa_num_attention_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads "
    "eos_token_id swa_num_key_value_heads num_global_key_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id "
    "decoder_start_token_id",
    3: "pad_token_id",
    6: "sliding_window sliding_window_size attention_window_size window_size attention_chunk_size",
}
_SMALL = {name: value for value, names in _SMALL.items() for name in names.split()}
# What some architectures need besides, to be built at this size with every kind of layer.
_MAMBA_HYBRID = {"attention_hidden_size": 64, "attention_head_dim": 16, "n_mamba_heads": 2}
_INDEXER = {
    # With few heads, scores tie at 0 and the choice of keys is arbitrary.
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 1, 1],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": _MAMBA_HYBRID,
    "zamba2": _MAMBA_HYBRID | {"kv_channels": 8, "mamba_headdim": 32},
}


def _small_fields(config):
    """Lists with an item for each layer keep one of each kind. The config derives the rest."""
    fields, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            inner = _small_fields(value) | _SPECIAL.get(value.model_type, {})
            fields[name] = {"model_type": value.model_type} | inner
        elif isinstance(value, list | tuple) and len(value) == layers and name[0] != "_":
            kinds = [item for place, item in enumerate(value) if item not in value[:place]]
            fields[name] = [_SMALL[name]] * 4 if name in _SMALL else (kinds * 4)[:4]
        elif name in _SMALL and (value is not None or name in _DERIVED):
            fields[name] = _SMALL[name]
        elif name in ("initializer_range", "init_std"):
            fields[name] = 0.2
        elif name == "is_decoder":
            fields[name] = True
    for alias, name in config.attribute_map.items():
        if alias in _SMALL and name not in fields and isinstance(vars(config).get(name), int):
            fields[name] = _SMALL[alias]
    if "kv_lora_rank" in fields:
        fields["num_key_value_heads"] = 4
    return fields


_DERIVED = (
    "head_dim",
    "num_key_value_heads",
    "pad_token_id",
    "num_experts_per_tok",
    "n_group",
    "topk_group",
)


def shrunk(kind, **fields):
    """Any causal architecture, with its default config made tiny."""
    torch.manual_seed(0)
    small = _small_fields(transformers.AutoConfig.for_model(kind))
    config = transformers.AutoConfig.for_model(kind, **small | _SPECIAL.get(kind, {}) | fields)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def uncached(model):
    last = {"logits_to_keep": 1} if model.config.model_type in ("llama", "mamba") else {}
    return lambda tokens: model(torch.tensor([tokens]), use_cache=False, **last).logits[0, -1]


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


def write_lfm2_gguf(model, tokenizer, path):
    config = model.config

    def describe(writer):
        heads = config.num_key_value_heads
        writer.add_feed_forward_length(model.model.layers[0].feed_forward.w1.out_features)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv([heads * (kind != "conv") for kind in config.layer_types])
        writer.add_shortconv_l_cache(config.conv_L_cache)
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tensors = {name: part.squeeze() for name, part in _renamed(model, gguf.MODEL_ARCH.LFM2).items()}
    return _write(path, "lfm2", config, tokenizer, describe, tensors)


def write_onnx(model, tokenizer, folder, *options):
    """Converts it with onnxruntime-genai's own builder, whose modules import each other by name."""
    import onnxruntime_genai

    source = str(folder.with_suffix(".source"))
    model.save_pretrained(source)
    tokenizer.save_pretrained(source)
    builder = Path(onnxruntime_genai.__file__).parent / "models" / "builder.py"
    arguments = ["", "-i", source, "-o", str(folder), "-p", "fp32", "-e", "cpu", "-c", source]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(builder.parent)
        patch.setattr("sys.argv", [*arguments, "--extra_options", "hf_token=false", *options])
        runpy.run_path(str(builder), run_name="__main__")
    return folder
