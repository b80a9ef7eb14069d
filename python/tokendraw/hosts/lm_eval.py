"""A model class for lm-eval. Importing this module also registers it as "tokendraw"."""

from typing import TYPE_CHECKING, Any

from .._engine.score import BATCH_TOKENS, score_ids
from .._extras import require
from ..backends import from_transformers

__all__ = ["TokendrawLM"]

_torch = require("torch", "lm-eval")
if TYPE_CHECKING:
    _HFLM = Any
else:
    _HFLM = require("lm_eval.models.huggingface", "lm-eval").HFLM


class TokendrawLM(_HFLM):  # type: ignore[misc]
    """lm-eval's `HFLM`, with the same arguments, whose log-likelihoods share their prefixes.

    `batch_tokens` is the most tokens in a pass. Generation is still `HFLM`'s own.
    """

    def __init__(self, *arguments: Any, batch_tokens: int = BATCH_TOKENS, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.backend != "causal":
            raise ValueError(f"TokendrawLM cannot honour backend={self.backend!r}: use HFLM")
        if self.softmax_dtype not in (None, _torch.float32, _torch.float64):
            raise ValueError(
                f"TokendrawLM cannot honour softmax_dtype={self.softmax_dtype}: "
                "its softmax has at least the precision of float32"
            )
        runtime: Any = from_transformers(self.model, self.tokenizer)
        # HFLM scores with the model's own logits.
        runtime._suppress(())
        self._runtime = runtime
        self._batch_tokens = batch_tokens
        self._runtime.context_length = self.max_length

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        # As lm-eval does, drop the start of a context that is too long.
        pairs = [
            (context[-max(self.max_length + 1 - len(rest), 1) :], rest)
            for _, context, rest in requests
        ]
        with require("tqdm", "lm-eval").tqdm(
            unit="token", disable=disable_tqdm or self.rank != 0
        ) as bar:

            def progress(fed: int, total: int) -> None:
                bar.total = total
                bar.update(fed - bar.n)

            dtype = self.mixed_precision_dtype
            with _torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                results = score_ids(self._runtime, pairs, self._batch_tokens, progress)
        for (texts, _, _), result in zip(requests, results, strict=True):
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, result)
        return results


require("lm_eval.api.registry", "lm-eval").register_model("tokendraw")(TokendrawLM)
