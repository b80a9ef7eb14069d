"""For transformers' `generate`: our whole loop, or our stages inside its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._engine.generate import stream
from .._extras import require
from .._known import known_about
from .._sampling.settings import Settings
from .._speculation.modes import Speculate
from .._text.vocabulary import Vocabulary
from ..backends import from_transformers
from ..backends._protocol import Backend
from ._follow import SamplerFollower

__all__ = ["LogitsProcessor", "custom_generate"]

_torch = require("torch", "transformers")
_library = require("transformers", "transformers")


def _settings(
    model: Any,
    input_ids: Any,
    processors: Any,
    config: Any,
    inputs: Mapping[str, Any],
    fields: Mapping[str, Any],
) -> Settings:
    options = config.to_dict()
    options["min_new_tokens"] = max(
        (options.pop("min_length", 0) or 0) - input_ids.shape[1], config.min_new_tokens or 0
    )
    settings = Settings.from_transformers(options, **fields)
    own = model._get_logits_processor(
        config, input_ids.shape[1], input_ids, device=input_ids.device, model_kwargs=dict(inputs)
    )
    extra = [
        type(processor).__name__
        for processor in processors
        if type(processor) not in map(type, own)
    ]
    extra += [
        name
        for name in ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
        if options.get(name)
    ]
    extra += [
        name
        for name in ("inputs_embeds", "pixel_values", "input_features")
        if inputs.get(name) is not None
    ]
    if extra:
        raise ValueError(
            f"custom_generate cannot honour {', '.join(extra)}: "
            "use our LogitsProcessor in transformers' own loop"
        )
    return settings


def custom_generate(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    seed: int | None = None,
    speculate: Speculate = "auto",
    draft_model: Backend | None = None,
    settings: Mapping[str, Any] | None = None,
    text_tokenizer: Any = None,
    token_streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Pass this as `model.generate(..., custom_generate=custom_generate)`.

    It honours the generation config and the stopping criteria, and takes a batch row by row. Row i
    has the seed `seed + i`, from torch's generator by default. `settings` holds more fields of
    ours, such as DRY's, whose text breakers need `text_tokenizer`. transformers keeps a `streamer`
    from us, so give one as `token_streamer`.
    """
    chosen = _settings(
        model, input_ids, logits_processor, generation_config, model_kwargs, settings or {}
    )
    # A backend would keep the model alive, so each call makes one, and only the costs are kept.
    backend = from_transformers(model, text_tokenizer)
    known_about(backend).costs = known_about(model).costs
    seed = int(_torch.randint(2**63 - 1, ())) if seed is None else seed
    mask, width = model_kwargs.get("attention_mask"), input_ids.shape[1]
    if token_streamer is not None:
        token_streamer.put(input_ids.cpu())
    rows = []
    for row, ids in enumerate(input_ids):
        prompt = ids if mask is None else ids[mask[row].bool()]
        chunks = stream(
            backend,
            prompt.tolist(),
            chosen,
            (seed + row) % 2**64,
            generation_config.max_length - width,
            speculate,
            draft_model,
        )
        for token in (token for chunk in chunks for token in chunk.tokens):
            ids = _torch.cat([ids, ids.new_tensor([token])])
            if token_streamer is not None:
                token_streamer.put(ids[-1:].cpu())
            if stopping_criteria(ids[None], None).all():
                break
        rows.append(ids)
    if token_streamer is not None:
        token_streamer.end()
    padding = generation_config._pad_token_tensor
    sequences = _torch.nn.utils.rnn.pad_sequence(rows, True, 0 if padding is None else int(padding))
    return (
        _library.generation.GenerateDecoderOnlyOutput(sequences=sequences)
        if generation_config.return_dict_in_generate
        else sequences
    )


class LogitsProcessor:
    """Brings DRY and our other stages to transformers' own loop, whose warpers run after it.

    Give a padded batch's `attention_mask`, so that padding is no part of any history. With
    `draw=True`, or mirostat or an adaptive target, it draws too and leaves only that token.
    """

    def __init__(
        self,
        settings: Settings,
        seed: int | None = None,
        vocabulary: Vocabulary | None = None,
        *,
        attention_mask: Any = None,
        draw: bool = False,
    ) -> None:
        self._arguments, self._draw = (settings, seed, vocabulary), draw
        self._followers = [SamplerFollower(*self._arguments)]
        self._is_text = (
            None
            if attention_mask is None
            else _torch.as_tensor(attention_mask).bool().cpu().numpy()
        )

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        texts, logits = input_ids.cpu().numpy(), scores.cpu()
        self._followers += [
            SamplerFollower(*self._arguments, stream=row)
            for row in range(len(self._followers), len(texts))
        ]
        keep = np.ones(texts.shape, bool)
        if self._is_text is not None:
            prompts, width = self._is_text.shape
            if len(texts) % prompts or width > texts.shape[1]:
                raise ValueError(
                    f"attention_mask has shape {self._is_text.shape}, "
                    f"which does not fit input_ids {texts.shape}"
                )
            # Beams and several sequences for a prompt repeat its row.
            keep[:, :width] = self._is_text.repeat(len(texts) // prompts, axis=0)
        rows = [
            self._followers[row].process(texts[row, keep[row]], logits[row], self._draw)
            for row in range(len(texts))
        ]
        return _torch.from_numpy(np.stack(rows)).to(scores)
