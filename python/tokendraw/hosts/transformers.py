"""For transformers' `generate`: our whole loop, or our stages inside its own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import _native
from .._engine.runner import Runner, Speculate
from .._engine.stream import Stream
from .._extras import require
from .._sampling.settings import Settings
from .._text.vocabulary import Vocabulary
from ..backends import from_transformers
from ..backends._protocol import Backend
from ._follow import SamplerFollower, running_call
from ._generate_arguments import checked_settings

__all__ = ["LogitsProcessor", "custom_generate"]

_torch = require("torch", "transformers")
_library = require("transformers", "transformers")
# Further rows wait for a place, as they do past the backend's own limit.
_MOST_ROWS = 1024


@contextmanager
def _as_backend(model: Any, tokenizer: Any) -> Iterator[Backend]:
    """A backend would keep the model alive, so each call makes one."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        backend: Any = from_transformers(model, tokenizer)
        # The call's own generation config says which tokens are suppressed.
        backend._suppress(())
        yield backend
    finally:
        for module, is_training in modes:
            module.training = is_training


def _in_step(streams: list[Stream], ids: Any, criteria: Any, padding: int, streamer: Any) -> Any:
    """Adds one token to every row at a time, so that criteria see what they do in transformers."""
    rows = [(token for chunk in stream for token in chunk.tokens) for stream in streams]
    # As there, a row that has stopped goes on unless there is an end token to pad after.
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    going = set(range(len(rows)))
    while True:
        column = [next(row, None) for row in rows]
        if all(column[row] is None for row in going):
            return ids
        column_ids = ids.new_tensor([padding if token is None else token for token in column])
        ids = _torch.cat([ids, column_ids[:, None]], dim=1)
        if streamer is not None:
            streamer.put(column_ids.cpu())
        for row in criteria(ids, None).nonzero()[:, 0].tolist():
            going.discard(row)
            if pads:
                streams[row].close()
                rows[row].close()
        if not going:
            return ids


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
    watermark: _native.Watermark | None = None,
    **model_kwargs: Any,
) -> Any:
    """Pass this as `model.generate(..., custom_generate=custom_generate)`.

    It honours the generation config and the stopping criteria, and a batch's rows share each pass.
    The first row has `seed`, by default from torch's generator, and the others derive theirs from
    it. `settings` holds more fields of ours, such as DRY's or a reasoning budget, whose texts need
    `text_tokenizer`. transformers keeps a `streamer` from us, so give one as `token_streamer`.
    """
    config, (count, width) = generation_config, input_ids.shape
    with _as_backend(model, text_tokenizer) as backend:
        chosen = checked_settings(
            model, input_ids, logits_processor, config, model_kwargs, settings or {}
        )
        seed = int(_torch.randint(2**63 - 1, ())) if seed is None else seed
        mask = model_kwargs.get("attention_mask")
        prompts = [
            ids if mask is None else ids[mask[row].bool()] for row, ids in enumerate(input_ids)
        ]
        runner = Runner(
            backend,
            speculate,
            draft_model,
            costs=None,
            for_call={},
            max_sequences=min(count, _MOST_ROWS),
            reuse_prefix=True,
        )
        maker = runner.read_options({"watermark": watermark}, has_text=False)
        requests = [
            maker.make(
                prompt.tolist(), chosen, _native.output_seed(seed, row), config.max_length - width
            )
            for row, prompt in enumerate(prompts)
        ]
        if token_streamer is not None:
            token_streamer.put(input_ids.cpu())
        padding = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        streams = Stream._submit(runner, requests, {}, is_stream=False)
        sequences = _in_step(streams, input_ids, stopping_criteria, padding, token_streamer)
    if token_streamer is not None:
        token_streamer.end()
    return (
        _library.generation.GenerateDecoderOnlyOutput(sequences=sequences)
        if config.return_dict_in_generate
        else sequences
    )


class LogitsProcessor:
    """Brings DRY and our other stages to transformers' own loop, whose warpers run after it.

    Give a padded batch's `attention_mask`, so that padding is no part of any history. With
    `draw=True`, a `watermark`, mirostat or an adaptive target, it draws too and leaves that token.
    """

    def __init__(
        self,
        settings: Settings,
        seed: int | None = None,
        vocabulary: Vocabulary | None = None,
        *,
        attention_mask: Any = None,
        draw: bool = False,
        watermark: _native.Watermark | None = None,
    ) -> None:
        self._draw = draw
        self._followers = [SamplerFollower(settings, seed, vocabulary, watermark=watermark)]
        self._is_text = (
            None
            if attention_mask is None
            else _torch.as_tensor(attention_mask).bool().cpu().numpy()
        )

    def reset(self) -> None:
        """Takes the next text for a new prompt. Only a loop of your own needs this."""
        self._followers = [self._followers[0].fresh()]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        texts, logits = input_ids.cpu().numpy(), scores.cpu()
        self._followers += [
            self._followers[0].fresh(stream=row) for row in range(len(self._followers), len(texts))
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
        call = running_call("transformers.generation.utils.GenerationMixin.generate")
        rows = [
            follower.within(call).process(texts[row, keep[row]], logits[row], self._draw)
            for row, follower in enumerate(self._followers[: len(texts)])
        ]
        return _torch.from_numpy(np.stack(rows)).to(scores)
