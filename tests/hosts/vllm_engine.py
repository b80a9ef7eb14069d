"""Plays vLLM's engine to `DryProcessor`, on CPU tensors, and checks every row that comes back.

With vLLM on the path, `main` uses its own loader, base class and context types. Its
`SamplingParams` and its tokenizers import the whole engine, so they have stand-ins.
"""

import random
import sys
from types import SimpleNamespace

import numpy as np
import tokendraw as td
import torch

SLOTS, LONGEST, WIDTH = 4, 96, 256
# In SmolLM2's vocabulary 42 is ":" and 198 a new line, which are default breakers.
TOKENS = [80, 81, 82] * 4 + [42, 198]
OPTIONS = [
    None,
    {"another_processors_option": 1},
    {"dry_multiplier": 0},
    {"dry_multiplier": 0.8},
    {"dry_multiplier": 2, "dry_base": 1.1, "dry_allowed_length": 1, "dry_window": 20},
    {"dry_multiplier": 0.3, "dry_allowed_length": 0, "dry_breakers": ["a`", [81, 81]]},
    {"dry_multiplier": -1, "dry_breakers": []},
    {"dry_multiplier": 1e30, "dry_base": 1e300, "dry_breakers": []},
]


def tokenizers_module(tokenizer):
    return SimpleNamespace(cached_tokenizer_from_config=lambda _: tokenizer)


def request_states():
    tokens = SimpleNamespace(gpu=torch.zeros(SLOTS, LONGEST, dtype=torch.int32))
    unused = dict.fromkeys(("prompt_len", "prefill_len", "total_len"))
    sizes = {"max_num_reqs": SLOTS, "vocab_size": WIDTH}
    return SimpleNamespace(device=torch.device("cpu"), all_token_ids=tokens, **sizes, **unused)


def play(processor, states, vocabulary, context_type, steps=300):
    """Returns how many rows were changed, of committed texts and of drafts."""
    dice, running, changed = random.Random(0), {}, [0, 0]
    for step in range(steps):
        for slot in range(SLOTS):
            if slot in running and (len(running[slot].text) > 80 or dice.random() < 0.04):
                del running[slot]
            if slot not in running and dice.random() < 0.6:
                options = dice.choice(OPTIONS)
                ours = {key: value for key, value in (options or {}).items() if "dry" in key}
                text, settings = dice.choices(TOKENS, k=dice.randint(1, 30)), td.Settings(**ours)
                running[slot] = SimpleNamespace(text=text, fed=0, settings=settings)
                params = SimpleNamespace(extra_args=options)
                processor.validate_params(params)
                assert processor.add_request(slot, params) == bool(settings.dry_multiplier)
        batch = dice.sample(sorted(running), dice.randint(min(len(running), 1), len(running)))
        rows = []
        for slot in batch:
            request = running[slot]
            # Whatever the slot's last request left stays behind the text.
            states.all_token_ids.gpu[slot, : len(request.text)] = torch.tensor(request.text)
            request.fed = min(request.fed + 12, len(request.text))
            is_decoding = request.fed == len(request.text)
            draft = dice.choices(TOKENS, k=dice.randint(0, 4) * is_decoding)
            text = request.text[: request.fed]
            rows += [(slot, offset, text + draft[:offset]) for offset in range(len(draft) + 1)]
            if is_decoding:
                request.text += [*draft[: dice.randint(0, len(draft))], dice.choice(TOKENS)]
        if not rows:
            continue
        slots, offsets, texts = zip(*rows, strict=True)
        context = context_type(
            expanded_idx_mapping=torch.tensor(slots, dtype=torch.int32),
            idx_mapping=torch.tensor(batch, dtype=torch.int32),
            idx_mapping_np=np.array(batch, np.int32),
            expanded_local_pos=torch.tensor(offsets, dtype=torch.int32),
            input_ids=torch.tensor([text[-1] for text in texts], dtype=torch.int32),
            pos=torch.tensor([len(text) - 1 for text in texts]),
            seq_lens_upper_bound_np=np.array([LONGEST] * len(batch)),
        )
        before = np.random.default_rng(step).normal(0, 3, (len(rows), WIDTH)).astype(np.float32)
        before[::3, 81] = -np.inf
        logits = torch.tensor(before)
        assert processor.apply(logits, context) is logits
        for (slot, offset, text), old, new in zip(rows, before, logits.numpy(), strict=True):
            expected = td.Sampler(running[slot].settings, 0, text, vocabulary).process(old)
            assert np.array_equal(new, expected), (step, slot, offset)
            changed[offset > 0] += not np.array_equal(old, new)
    return changed


def main(path):
    import pytest
    from tokenizers import Tokenizer
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.worker.gpu.sample import logits_processor as theirs

    names, states = ["tokendraw.hosts.vllm:DryProcessor"], request_states()
    validate = theirs.build_custom_logits_processors_params_validator(names)
    with pytest.raises(VLLMValidationError, match="dry_multiplier"):
        validate(SimpleNamespace(extra_args={"dry_multiplier": "much"}))
    tokenizer, config = Tokenizer.from_file(path), SimpleNamespace(model_config=None)
    sys.modules["vllm.tokenizers"] = tokenizers_module(tokenizer)
    (processor,) = theirs.build_custom_logits_processors(config, states, False, names)
    processor.apply_staged_writes()
    vocabulary = td.Vocabulary.from_tokenizer(tokenizer)
    print(*play(processor, states, vocabulary, theirs.LogitsContext))
