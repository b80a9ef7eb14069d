"""The same chains in llama.cpp and in transformers. Each gives a `prepare` and a `run`."""

import ctypes
import functools
import os
import tempfile

import numpy as np
import pytest


class LlamaCpp:
    """`llama_sampler_apply` on an array that is already filled, which favours it."""

    def __init__(self, params, vocab_size, history):
        self.api = api = pytest.importorskip("llama_cpp")
        self.chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        for stage in self._stages(params, vocab_size):
            api.llama_sampler_chain_add(self.chain, stage)
        for token in history:
            self.accept(token)
        self.ids = np.arange(vocab_size)
        self.data = np.zeros(vocab_size, dtype=[("id", "i4"), ("logit", "f4"), ("p", "f4")])

    def _stages(self, params, vocab_size):
        api = self.api
        if params["temperature"] == 0:
            yield api.llama_sampler_init_greedy()
            return
        if "repeat_penalty" in params:
            yield api.llama_sampler_init_penalties(vocab_size, 64, params["repeat_penalty"], 0, 0)
        if "dry_multiplier" in params:
            window = params["dry_penalty_last_n"]
            yield api.llama_sampler_init_dry(
                None, params["dry_multiplier"], 1.75, 2, window, None, 0
            )
        if params["top_k"]:
            yield api.llama_sampler_init_top_k(params["top_k"])
        if "typical_p" in params:
            yield api.llama_sampler_init_typical(params["typical_p"], 0)
        if params["top_p"] < 1:
            yield api.llama_sampler_init_top_p(params["top_p"], 0)
        if params["min_p"]:
            yield api.llama_sampler_init_min_p(params["min_p"], 0)
        if params["temperature"] != 1:
            yield api.llama_sampler_init_temp(params["temperature"])
        yield (
            api.llama_sampler_init_mirostat_v2(1, 5.0, 0.1)
            if "mirostat" in params
            else api.llama_sampler_init_dist(1)
        )

    def accept(self, token):
        self.api.llama_sampler_accept(self.chain, int(token))

    def prepare(self, row):
        self.data["id"], self.data["logit"], self.data["p"] = self.ids, row, 0
        pointer = self.data.ctypes.data_as(self.api.llama_token_data_p)
        array = self.api.llama_token_data_array(
            data=pointer, size=len(row), selected=-1, sorted=False
        )
        return self.chain, ctypes.byref(array)

    @property
    def run(self):
        return self.api.llama_sampler_apply


@functools.cache
def _context(vocab_size):
    """A llama.cpp context that has made one row. Its model is a stand-in of the least size."""
    api, gguf, width = pytest.importorskip("llama_cpp"), pytest.importorskip("gguf"), 32
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {
        "token_embd": (vocab_size, width),
        **dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), width),
        **{f"blk.0.{name}": (width, width) for name in matrices},
    }
    with tempfile.NamedTemporaryFile() as file:
        writer = gguf.GGUFWriter(file.name, "llama")
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(vocab_size)
        writer.add_context_length(256)
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(width)
        writer.add_block_count(1)
        writer.add_head_count(1)
        writer.add_layer_norm_rms_eps(1e-5)
        for name, shape in shapes.items():
            writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        path = os.fsencode(file.name)
        model = api.llama_model_load_from_file(path, api.llama_model_default_params())
    context = api.llama_init_from_model(model, api.llama_context_default_params())
    token = api.llama_token(0)
    assert api.llama_decode(context, api.llama_batch_get_one(ctypes.byref(token), 1)) == 0
    return context


class LlamaCppFromLogits(LlamaCpp):
    """`llama_sampler_sample`, which starts from the context's row of logits, as we do."""

    def __init__(self, params, vocab_size, history):
        super().__init__(params, vocab_size, history)
        self.context = _context(vocab_size)
        logits = self.api.llama_get_logits_ith(self.context, -1)
        self.logits = np.ctypeslib.as_array(logits, (vocab_size,))

    def prepare(self, row):
        self.logits[:] = row
        return self.chain, self.context, -1

    @property
    def run(self):
        return self.api.llama_sampler_sample


class Transformers:
    """Its processors and its draw, on one thread."""

    def __init__(self, params, vocab_size, history):
        self.torch, library = pytest.importorskip("torch"), pytest.importorskip("transformers")
        if "mirostat" in params or "dry_multiplier" in params:
            pytest.skip("transformers has no such stage")
        self.greedy = params["temperature"] == 0
        stages = [
            (library.TopKLogitsWarper, params["top_k"], 0),
            (library.TypicalLogitsWarper, params.get("typical_p", 1), 1),
            (library.TopPLogitsWarper, params["top_p"], 1),
            (library.MinPLogitsWarper, params["min_p"], 0),
            (library.TemperatureLogitsWarper, params["temperature"], 1),
        ]
        self.stages = [
            kind(value) for kind, value, off in stages if value != off and not self.greedy
        ]
        self.scores = self.torch.zeros(1, vocab_size)

    def accept(self, token):
        pass

    def prepare(self, row):
        self.scores.numpy()[0] = row
        return (self.scores,)

    def run(self, scores):
        for stage in self.stages:
            scores = stage(None, scores)
        return scores.argmax() if self.greedy else self.torch.multinomial(scores.softmax(-1), 1)
