"""`custom_generate` honours an argument as transformers does, or refuses it by name."""

import pytest
import tiny_models
import torch
import transformers
from tokendraw.hosts.transformers import custom_generate

MASK = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 1, 1]])
BATCH = {
    "input_ids": torch.tensor([[5, 6, 7, 8], [2, 2, 9, 7], [5, 6, 9, 9]]),
    "attention_mask": MASK,
}


def ours(model, **options):
    return model.generate(
        **BATCH, max_new_tokens=9, custom_generate=custom_generate, **options
    ).tolist()


def test_the_rows_share_each_pass():
    model, passes = tiny_models.build("llama"), []
    expected = model.generate(**BATCH, max_new_tokens=9, min_new_tokens=9).tolist()
    model.register_forward_hook(lambda *_: passes.append(1))
    # One row waits a pass for the prefix that it shares with another.
    assert ours(model, speculate="off", min_new_tokens=9) == expected and len(passes) == 10


@pytest.mark.parametrize("eos_token_id", [2, None])
def test_a_criterion_with_state_and_a_limit_for_each_row(eos_token_id):
    class Limits(transformers.StoppingCriteria):
        calls = 0

        def __call__(self, input_ids, scores, **options):
            self.calls += 1
            return torch.tensor([2, 6, 4]) <= self.calls

    model = tiny_models.build("llama")
    model.generation_config.eos_token_id = eos_token_id
    expected = model.generate(**BATCH, max_new_tokens=9, stopping_criteria=[Limits()]).tolist()
    assert ours(model, stopping_criteria=[Limits()]) == expected


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_inputs_that_would_change_the_text_are_refused_and_the_others_pass():
    model, positions = tiny_models.build("gpt2"), (MASK.cumsum(-1) - 1).clamp(0)
    filled = transformers.DynamicCache()
    model(BATCH["input_ids"][:, :2], past_key_values=filled)
    for name, options in (
        ("position_ids", {"position_ids": positions + 1}),
        ("token_type_ids", {"token_type_ids": 0 * MASK}),
        ("past_key_values|cache", {"past_key_values": filled}),
        (
            "TopKLogitsWarper",
            {"do_sample": True, "logits_processor": [transformers.TopKLogitsWarper(1)]},
        ),
        (
            "RepetitionPenalty",
            {
                "repetition_penalty": 1.1,
                "logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(2.0)],
            },
        ),
    ):
        with pytest.raises(ValueError, match=f"cannot honour .*({name})"):
            ours(model, **options)
    assert ours(model, position_ids=positions, past_key_values=transformers.DynamicCache()) == ours(
        model
    )


def test_a_recurrent_model_is_served():
    model, ids = tiny_models.build("mamba"), BATCH["input_ids"][::2]
    output = model.generate(ids, max_new_tokens=5, custom_generate=custom_generate)
    assert output.tolist() == model.generate(ids, max_new_tokens=5).tolist()


def test_stop_strings(tiny):
    model, tokenizer = tiny.model, tiny.tokenizer
    stop = tokenizer.decode(model.generate(**BATCH, max_new_tokens=3)[0, -1:])
    expected = model.generate(**BATCH, max_new_tokens=9, stop_strings=stop, tokenizer=tokenizer)
    # transformers drops `tokenizer` for any custom loop, so it cannot make this criterion itself.
    criteria = [transformers.StopStringCriteria(tokenizer, stop)]
    assert ours(model, stopping_criteria=criteria) == expected.tolist()


def test_each_modules_mode_is_restored():
    model = tiny_models.build("gpt2")
    expected = ours(model)
    model.train().lm_head.eval()
    assert ours(model) == expected and model.training and not model.lm_head.training
