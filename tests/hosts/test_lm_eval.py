"""The arguments of lm-eval's `HFLM` that change a log-likelihood."""

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tokendraw.hosts.lm_eval import TokendrawLM


def test_mixed_precision_is_honoured(tiny):
    request, seen = [Instance("loglikelihood", {}, ("The cup was", " too big."), 0)], []
    layer = tiny.model.model.layers[0].mlp
    with layer.register_forward_hook(lambda _, inputs, output: seen.append(str(output.dtype))):
        theirs, ours, plain = (
            kind(tiny.model, tokenizer=tiny.tokenizer, mixed_precision_dtype=dtype).loglikelihood(
                request
            )[0][0]
            for kind, dtype in ((HFLM, "bfloat16"), (TokendrawLM, "bfloat16"), (TokendrawLM, None))
        )
    assert seen.count("torch.bfloat16") == 2 and seen[-1] == "torch.float32"
    assert ours == pytest.approx(theirs, rel=0.02) and ours != plain


@pytest.mark.parametrize("option", [{"softmax_dtype": "float16"}, {"backend": "seq2seq"}])
def test_an_argument_that_cannot_be_honoured_is_named(option, tiny):
    with pytest.raises(ValueError, match=f"cannot honour {next(iter(option))}"):
        TokendrawLM(tiny.model, tokenizer=tiny.tokenizer, **option)
