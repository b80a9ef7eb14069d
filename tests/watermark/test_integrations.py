"""Every adapter that makes a request takes a watermark."""

import pickle

import pytest
import tokendraw as td
import torch
from test_server import serving
from tokendraw.hosts import llamacpp, transformers
from watermark.test_marking import MARK

IDS = torch.tensor([[5, 6, 7]] * 2)


def is_marked(tokens):
    return MARK.detect(tokens).p_value < 1e-9


def test_transformers_two_ways_in(tiny):
    options = {"max_new_tokens": 40, "min_new_tokens": 40, "attention_mask": torch.ones_like(IDS)}
    ours = {"custom_generate": transformers.custom_generate, "watermark": MARK, "do_sample": True}
    processor = transformers.LogitsProcessor(td.Settings(), 1, watermark=MARK)
    for way in (ours, {"logits_processor": [processor]}):
        first, second = tiny.model.generate(IDS, **options, **way)[:, 3:].tolist()
        assert first != second and is_marked(first) and is_marked(second)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(processor)


def test_llama_cpp_pythons_two_ways_in(gguf_path):
    processor = llamacpp.LogitsProcessor(td.Settings(), 1, watermark=MARK)
    for watermark, processors in ((MARK, None), (None, [processor])):
        llama = llamacpp.Llama(str(gguf_path), verbose=False, watermark=watermark)
        tokens = llama.generate([5, 6, 7], logits_processor=processors)
        assert is_marked([next(tokens) for _ in range(40)])


def test_the_example_server(tiny):
    with serving(tiny, watermark=MARK) as client:
        ask = {"model": "tiny", "prompt": "Hello", "max_tokens": 40, "seed": 3}
        reply = client.completions.with_raw_response.create(**ask, n=2)
        texts = [choice.text for choice in reply.parse().choices]
        assert texts[0] == td.generate(tiny, "Hello", None, 3, 40, watermark=MARK).text != texts[1]
        assert reply.headers["x-watermarked"] == "true"
        greedy = client.completions.with_raw_response.create(**ask, temperature=0, stream=True)
        assert greedy.headers["x-watermarked"] == "false" and list(greedy.parse())
