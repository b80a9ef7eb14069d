"""Many texts at once, on a model that we run."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from .. import _native
from .._sampling.settings import Settings
from .._speculation.modes import Speculate
from .._speculation.ouroboros import Ouroboros
from .._text.prompts import Prompt, is_chat
from ..backends._protocol import Backend
from .results import Generation
from .runner import Options, Runner
from .score import BATCH_TOKENS, Part, score
from .stream import Stream


def _for_each(name: str, value: Any, count: int) -> list[Any] | None:
    """`value` as a list with an entry for each prompt, or None if it is one value for all."""
    if (
        not isinstance(value, Iterable)
        or isinstance(value, str | Mapping)
        or getattr(value, "ndim", 1) == 0
    ):
        return None
    values = list(value)
    if len(values) != count:
        raise ValueError(
            f"{name} must be one value, or one for each of the {count} prompts, got {len(values)}"
        )
    return values


def _seeds(seeds: Any, count: int) -> list[Any]:
    if (each := _for_each("seeds", seeds, count)) is not None:
        return each
    if seeds is None:
        return [None] * count
    first = _native.Sampler(Settings(), seeds).seed
    return [(first + place) % 2**64 for place in range(count)]


class Engine:
    """Runs up to `max_sequences` requests in each pass of `model`, from any thread or task.

    `speculate` and `draft_model` are as in `generate`. With `reuse_prefix`, what is in the KV cache
    is not fed again. Requests share that cache and a drafter, so one's speed can hint at another's
    text: keep an engine for each tenant.
    """

    def __init__(
        self,
        model: Backend,
        max_sequences: int = 16,
        speculate: Speculate = "auto",
        draft_model: Backend | None = None,
        reuse_prefix: bool = True,
    ) -> None:
        if isinstance(speculate, Ouroboros) and speculate.pool is None and not speculate.warm_start:
            raise ValueError("an engine's requests share one pool, so warm_start must be True")
        self._runner = Runner(
            model,
            speculate,
            draft_model,
            is_default=False,
            max_sequences=max_sequences,
            reuse_prefix=reuse_prefix,
        )

    def generate(
        self,
        prompts: Iterable[Prompt],
        settings: Settings | Sequence[Settings | None] | None = None,
        seeds: int | Sequence[int | None] | None = None,
        max_tokens: int | Sequence[int] = 256,
        **options: Unpack[Options],
    ) -> list[Generation]:
        """Continues each prompt to its end, and returns the results in order.

        `settings`, `seeds` and `max_tokens` are one value, or one for each prompt. One seed gives
        prompt i the seed + i. The options are those of `tokendraw.stream`. A bad argument raises
        before any work. A request that fails later has the reason "error", and an `error`.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a list of prompts, got {type(prompts).__name__}")
        prompts = list(prompts)
        if is_chat(prompts) and "role" in prompts[0]:
            raise TypeError("prompts must be a list of prompts, got one chat: put it in a list")
        if "seed" in options:
            raise TypeError("unexpected keyword argument 'seed': for a list of prompts it is seeds")
        count = len(prompts)
        maker, clock = self._runner.read_options(dict(options))
        arguments = zip(
            prompts,
            _for_each("settings", settings, count) or [settings] * count,
            _seeds(seeds, count),
            _for_each("max_tokens", max_tokens, count) or [max_tokens] * count,
            strict=True,
        )
        requests: list[_native.NewRequest] = []
        try:
            requests.extend(maker.make(*each) for each in arguments)
        except (TypeError, ValueError) as error:
            error.add_note(f"This is about prompts[{len(requests)}].")
            raise
        streams = Stream._submit(self._runner, requests, clock, is_stream=False)
        try:
            return [stream._result() for stream in streams]
        finally:
            for stream in reversed(streams):
                stream.close()

    def stream(
        self,
        prompt: Prompt,
        settings: Settings | None = None,
        seed: int | None = None,
        max_tokens: int = 256,
        **options: Unpack[Options],
    ) -> Stream:
        """Continues `prompt` chunk by chunk. It joins the next pass, whoever asks for that."""
        maker, clock = self._runner.read_options(dict(options))
        request = maker.make(prompt, settings, seed, max_tokens)
        return Stream._submit(self._runner, [request], clock, is_stream=True)[0]

    def score(
        self,
        pairs: Iterable[tuple[Prompt, Part]],
        *,
        batch_tokens: int = BATCH_TOKENS,
        progress: Callable[[int, int], object] | None = None,
    ) -> list[float]:
        """As `tokendraw.score`. Its passes take turns with those of the engine's requests."""
        model = self._runner.model.backend
        return score(model, pairs, batch_tokens=batch_tokens, progress=progress)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what it has learnt: the costs of passes, and its drafter and pool with their text.

        An old file stays whole if that fails. The KV cache is not saved.
        """
        self._runner.native.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces what it has learnt by what an engine with the same `speculate` saved.

        A damaged file, or one of an engine with other parts, is a ValueError that changes nothing.
        """
        self._runner.native.load(path)
