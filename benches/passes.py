"""Times one decoding pass of many texts, beside the other ways to run it.

    python benches/passes.py HuggingFaceTB/SmolLM2-135M-Instruct --texts 16 --tokens 100 2000
    python benches/passes.py 360M-q8_0.gguf

Each figure is the median of passes that take turns, in milliseconds. The texts are copies of one,
but on llama.cpp, where copies would share their cells, each is fed apart unless `--shared` is set.
"""

import argparse
import statistics
import time

import tokendraw as td
from tokendraw.backends._protocol import Feed


def fill(model, texts, tokens, shared):
    for text in range(texts):
        if text and shared:
            model.copy_prefix(0, text, tokens)
            continue
        model.truncate_sequence(text, 0)
        model.forward_batch([Feed(text, range(100, 100 + tokens), range(-1, tokens - 1), [])])
        model.keep_path(text, range(tokens))


def ours(model, groups):
    def run():
        for group in groups:
            model.forward_batch([Feed(text, [7], [-1], [0]) for text in group])
            for text in group:
                model.keep_path(text, [0])

    return run


def theirs(hf_model, texts, tokens, packed):
    """transformers' own batch, or all the texts in one row under one dense mask."""
    import torch
    from tokendraw.backends._transformers.kv_cache import KVCache
    from transformers import DynamicCache

    config, cache = hf_model.config, KVCache() if packed else DynamicCache()
    rows, length = (1, texts * tokens) if packed else (texts, tokens)
    like = {"dtype": hf_model.dtype, "device": hf_model.device}
    for layer in range(config.num_hidden_layers):
        states = torch.randn(rows, config.num_key_value_heads, length, config.head_dim, **like)
        cache.update(states, states, layer)
    ids = torch.full((rows, texts // rows), 7, device=hf_model.device)

    @torch.inference_mode()
    def run():
        keys = cache.get_seq_length() + ids.shape[1]
        if packed:
            mask = (torch.arange(keys) % texts == torch.arange(texts)[:, None])[None, None]
        else:
            # Texts of unequal lengths are padded.
            mask = torch.ones(texts, keys, dtype=torch.long)
            mask[0, 0] = 0
        inputs = {"attention_mask": mask.to(ids.device), "position_ids": ids * 0 + tokens}
        hf_model(ids, past_key_values=cache, **inputs).logits[0, 0, 0].item()

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--texts", type=int, default=16)
    parser.add_argument("--tokens", type=int, nargs="+", default=[100])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--shared", action="store_true")
    parser.add_argument("--device")
    options = parser.parse_args()
    texts, is_gguf = options.texts, options.model.endswith(".gguf")
    for tokens in options.tokens:
        room = tokens + 3 * options.rounds
        sizes = {"context_length": room, "cache_tokens": texts * room}
        # All the ways get the same weights, so that only their attention differs.
        plain = {"device": options.device, "pack_weights": False}
        model = td.load(options.model, **(sizes if is_gguf else plain))
        fill(model, texts, tokens, options.shared or not is_gguf)
        ways = {
            "one pass": ours(model, [range(texts)]),
            "a pass for each": ours(model, [[text] for text in range(texts)]),
        }
        if not is_gguf:
            ways["transformers' padded batch"] = theirs(model.model, texts, tokens, packed=False)
            ways["one dense mask"] = theirs(model.model, texts, tokens, packed=True)
        times = {name: [] for name in ways}
        for _ in range(options.rounds):
            for name, run in ways.items():
                start = time.perf_counter()
                run()
                times[name].append(1000 * (time.perf_counter() - start))
        medians = (f"{name} {statistics.median(each):.0f}" for name, each in times.items())
        print(f"{texts} texts of {tokens} tokens: {', '.join(medians)}", flush=True)


if __name__ == "__main__":
    main()
