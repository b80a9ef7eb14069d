"""Random GGUF files of llama.cpp's own architectures, with a token for each byte."""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

WINDOW = 16
_SIZES = {
    "context_length": 16384,
    "embedding_length": 32,
    "block_count": 2,
    "feed_forward_length": 32,
    "attention.head_count": 2,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.layer_norm_epsilon": 1e-5,
}
_WINDOW = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}
_EXPERTS = {
    # Every expert is used, so that rounding cannot change which ones are.
    "expert_count": 2,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 32,
    "expert_gating_func": 2,
    "expert_weights_scale": 1.0,
    "expert_weights_norm": True,
    "leading_dense_block_count": 1,
}
_LATENT = _EXPERTS | {
    "attention.head_count_kv": 1,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 32,
    "attention.key_length": 48,
    "attention.value_length": 32,
    "attention.key_length_mla": 32,
    "attention.value_length_mla": 16,
    "rope.dimension_count": 16,
}
_INDEXER = {
    "attention.indexer.head_count": 2,
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": 4096,
}
_CONVOLUTION = {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3}
# The architecture and the metadata of a model with each kind of cache.
CACHES = {
    "plain": ("llama", {}),
    "sliding": ("gemma3", _WINDOW),
    # llama.cpp fixes a chunk at 8,192 tokens.
    "chunked": ("llama4", _EXPERTS | {"block_count": 4, "interleave_moe_layer_step": 2}),
    "latent": ("deepseek2", _LATENT),
    "sparse": ("deepseek32", _LATENT | _INDEXER),
    "block-sparse": (
        "minimax-m3",
        _EXPERTS
        | _INDEXER
        | {
            "attention.indexer.top_k": 2,
            "attention.indexer.block_size": 4,
            "attention.indexer.local_blocks": 1,
        },
    ),
    "recurrent": (
        "mamba",
        {"ssm.conv_kernel": 4, "ssm.inner_size": 64, "ssm.state_size": 16, "ssm.time_step_rank": 2},
    ),
    "hybrid": ("lfm2", _CONVOLUTION),
    "sliding hybrid": ("lfm2", _CONVOLUTION | _WINDOW),
    "compressed": (
        "deepseek4",
        _EXPERTS
        | _INDEXER
        | _WINDOW
        | {
            "attention.head_count_kv": 1,
            "attention.key_length": 32,
            "attention.value_length": 32,
            "attention.q_lora_rank": 32,
            "attention.output_group_count": 2,
            "attention.output_lora_rank": 16,
            "attention.compress_ratios": [4, 128],
            "attention.compress_rope_freq_base": 1e4,
            "rope.dimension_count": 16,
            "hyper_connection.count": 4,
            "hyper_connection.sinkhorn_iterations": 2,
            "hyper_connection.epsilon": 1e-6,
            "hash_layer_count": 0,
            "swiglu_clamp_exp": 10.0,
            "expert_gating_func": 4,
        },
    ),
}


def _save(path, architecture, fields, tensors, quantised):
    writer, kind = gguf.GGUFWriter(path, architecture), gguf.TokenType
    file_type = gguf.LlamaFileType.MOSTLY_Q8_0 if quantised else gguf.LlamaFileType.ALL_F32
    writer.add_file_type(file_type)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.BYTE] * 256)
    writer.add_add_space_prefix(False)
    adders = {int: "uint32", float: "float32", bool: "bool", str: "string", list: "array"}
    for key, value in (_SIZES | fields).items():
        name = key if key.startswith(("tokenizer.", "general.")) else f"{architecture}.{key}"
        getattr(writer, f"add_{adders[type(value)]}")(name, value)
    for name, values in tensors.items():
        if quantised and values.ndim > 1 and values.shape[-1] % 32 == 0:
            q8 = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(values, q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Tensor(ctypes.Structure):
    """The start of a `ggml_tensor`."""

    _fields_ = (("type", ctypes.c_int), ("buffer", ctypes.c_void_p), ("ne", ctypes.c_int64 * 4))


class _Reading(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def _shapes(path):
    """Asks llama.cpp which tensors go with a file's metadata."""
    (library, *_) = (Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base.*")
    ggml, shapes = ctypes.CDLL(str(library)), {}
    ggml.gguf_init_from_file.restype, ggml.ggml_get_name.restype = ctypes.c_void_p, ctypes.c_char_p

    @llama_cpp.llama_model_set_tensor_data_t
    def note(address, _):
        tensor = ctypes.c_void_p(address)
        sizes = _Tensor.from_address(address).ne[: ggml.ggml_n_dims(tensor)]
        shapes[ggml.ggml_get_name(tensor).decode()] = sizes[::-1]

    metadata = ctypes.c_void_p(ggml.gguf_init_from_file(bytes(path), _Reading(True, None)))
    params = llama_cpp.llama_model_default_params()
    model = llama_cpp.llama_model_init_from_user(metadata, note, None, params)
    assert model, "llama.cpp refuses the metadata"
    llama_cpp.llama_model_free(model)
    ggml.gguf_free(metadata)
    return shapes


def write(path, architecture, fields, quantised=False):
    """A key of `fields` is general or the tokenizer's, or else follows the architecture's name."""
    _save(path, architecture, fields, {}, quantised)
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in _shapes(path).items():
        # llama.cpp lists the optional tensors too.
        if not name.endswith("scale") and not name.startswith("rope_"):
            values = rng.normal(float("norm.weight" in name), shape[-1] ** -0.5, shape)
            tensors[name] = (-abs(values) if name.endswith("ssm_a") else values).astype(np.float32)
    _save(path, architecture, fields, tensors, quantised)
    return path
