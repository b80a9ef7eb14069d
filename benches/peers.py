"""The same chains in llama.cpp and in transformers. Each gives a `prepare` and a `run`."""

import ctypes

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
