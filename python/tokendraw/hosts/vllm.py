"""DRY as a logits processor of vLLM. The core finds the edits, and the device makes them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._extras import require
from .._native import Sampler
from .._sampling.settings import Settings
from .._text.vocabulary import Vocabulary

__all__ = ["DryProcessor"]

_INTERFACE = "vllm.v1.worker.gpu.sample.logits_processor.interface"
_FIELDS = ("dry_multiplier", "dry_base", "dry_allowed_length", "dry_window", "dry_breakers")
# The worker tokenises the breakers' endings while every request waits, and cannot refuse one. No
# vocabulary makes that long work of this many bytes, or brings them to the core's own limit.
_MOST_BREAKER_BYTES = 2**10

if TYPE_CHECKING:
    _Base = object
else:
    try:
        _Base = require(_INTERFACE, "vllm").LogitsProcessor
    except ImportError:
        # vLLM pins a torch of its own, so the tests and the reference read this class without it.
        _Base = object


def _settings(sampling_params: Any) -> Settings:
    """Other processors read `extra_args` too, so only the keys that start with dry_ are ours."""
    extra = sampling_params.extra_args or {}
    fields = {key: value for key, value in extra.items() if str(key).startswith("dry_")}
    if unknown := fields.keys() - _FIELDS:
        raise ValueError(f"unknown option {min(unknown)!r}: DRY takes {', '.join(_FIELDS)}")
    if fields and "dry_multiplier" not in fields:
        raise ValueError(f"{min(fields)} needs dry_multiplier, which turns DRY on")
    try:
        settings = Settings(**fields)
    except TypeError as error:
        # vLLM answers a ValueError as a bad request.
        raise ValueError(str(error)) from error
    size = sum(len(each.encode()) for each in settings.dry_breakers if isinstance(each, str))
    if size > _MOST_BREAKER_BYTES:
        raise ValueError(
            f"the strings of dry_breakers may hold {_MOST_BREAKER_BYTES} bytes in all, got {size}"
        )
    return settings


class DryProcessor(_Base):
    """Start vLLM with `--logits-processors tokendraw.hosts.vllm:DryProcessor`.

    A request turns it on with the `dry_` fields of `Settings` in its `extra_args`.
    """

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._torch, self._states = require("torch", "vllm"), req_states
        tokenizers = require("vllm.tokenizers", "vllm")
        tokenizer = tokenizers.cached_tokenizer_from_config(vllm_config.model_config)
        if tokenizer is None:
            raise ValueError("DRY's breakers need the tokenizer, and skip_tokenizer_init is set")
        self._vocabulary = Vocabulary.from_tokenizer(tokenizer)
        # By slot. A request gets its sampler at its first row, when vLLM has written its prompt.
        self._settings: dict[int, Settings] = {}
        self._samplers: dict[int, Sampler] = {}

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        """Raises a ValueError for a bad option, so that vLLM refuses the request."""
        _settings(sampling_params)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """Gives a slot to a new request, and returns whether that uses DRY."""
        self._settings.pop(req_idx, None)
        self._samplers.pop(req_idx, None)
        settings = _settings(sampling_params)
        if settings.dry_multiplier:
            self._settings[req_idx] = settings
        return req_idx in self._settings

    def apply(self, logits: Any, ctx: Any) -> Any:
        """Lowers, in place, the logits that would extend a repeat, in the draft's rows too."""
        if self._settings.keys().isdisjoint(ctx.idx_mapping_np.tolist()):
            return logits
        torch = self._torch
        edits = list(self._edits(ctx, logits.shape[1]))
        if not any(len(losses) for _, losses in edits):
            return logits
        places, losses = (
            torch.from_numpy(np.concatenate(parts, axis=-1)).to(logits.device)
            for parts in zip(*edits, strict=True)
        )
        # In float64 and saturating, as the sampler does it. A masked token stays masked.
        old, most = logits[places[0], places[1]], torch.finfo(logits.dtype).max
        new = (old.double() - losses).clamp(-most, most).to(logits.dtype)
        logits[places[0], places[1]] = torch.where(old.isfinite(), new, old)
        return logits

    def _edits(self, ctx: Any, width: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """For each request: the rows and ids that change, and what each loses."""
        parts = (ctx.expanded_idx_mapping, ctx.expanded_local_pos, ctx.pos, ctx.input_ids)
        slots, offsets, positions, fed = self._torch.stack([p.long() for p in parts]).cpu().numpy()
        starts = np.flatnonzero(offsets == 0).tolist()
        spans = {
            int(slots[start]): (start, end)
            for start, end in zip(starts, [*starts[1:], len(slots)], strict=True)
            if slots[start] in self._settings
        }
        self._catch_up({slot: int(positions[start]) + 1 for slot, (start, _) in spans.items()})
        for slot, (start, end) in spans.items():
            # An id below 0 pads a draft, and no row from there on is used.
            draft = fed[start + 1 : end]
            rows, ids, losses = self._samplers[slot]._dry_losses(draft[np.cumprod(draft >= 0) > 0])
            yield np.stack([start + rows, ids])[:, ids < width], losses[ids < width]

    def _catch_up(self, lengths: dict[int, int]) -> None:
        """Brings each slot's sampler to that length, with one copy of all the tokens they lack."""
        missing, samplers = {}, self._samplers
        for slot, length in lengths.items():
            if slot in samplers and samplers[slot].position > length:
                del samplers[slot]
            known = samplers[slot].position if slot in samplers else 0
            missing[slot] = self._states.all_token_ids.gpu[slot, known:length]
        if not missing:
            return
        copied = self._torch.cat(list(missing.values())).cpu()
        for slot, tokens in zip(missing, copied.split([*map(len, missing.values())]), strict=True):
            if slot in samplers:
                samplers[slot].accept(tokens.numpy())
            else:
                samplers[slot] = Sampler(self._settings[slot], 0, tokens.numpy(), self._vocabulary)
