"""Many texts at once, on a model that we run."""

import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, Unpack

from .. import _native
from .._sampling.settings import Settings
from .._text.prompts import Prompt, is_chat
from ..backends._protocol import Backend
from .constraint import Constraint
from .results import Generation
from .runner import MAX_WAITING, Costs, Options, Runner, Speculate
from .score import BATCH_TOKENS, Part, Progress, score
from .stream import Stream


def _for_each(name: str, value: Any, count: int) -> list[Any] | None:
    """`value` as a list with an entry for each prompt, or None if it is one value for all."""
    if (
        not isinstance(value, Iterable)
        or isinstance(value, str | bytes | Mapping)
        or getattr(value, "ndim", 1) == 0
    ):
        return None
    values = list(value)
    if len(values) != count:
        single = "" if name == "constraints" else "one value, or "
        raise ValueError(
            f"{name} must be {single}one for each of the {count} prompts, got {len(values)}"
        )
    return values


def _seeds(seeds: Any, count: int) -> list[Any]:
    if (each := _for_each("seeds", seeds, count)) is not None:
        return each
    if seeds is None:
        return [None] * count
    return [_native.output_seed(seeds, place) for place in range(count)]


def _predictions(given: Any, count: int) -> list[Any] | None:
    """A list of ids is one prediction for all."""
    first = given[0] if isinstance(given, list | tuple) and given else 0
    is_for_each = first is None or isinstance(first, Sized) or getattr(given, "ndim", 1) == 2
    return _for_each("prediction", given, count) if is_for_each else None


class Engine:
    """Runs up to `max_sequences` requests in each pass of `model`, from any thread or task.

    `speculate`, `draft_model` and `costs` are as in `generate`. With `reuse_prefix`, what is in the
    KV cache is not fed again. Requests share that cache and a drafter only within a `cache_salt`.
    Past `max_waiting` waiting streams, a new one raises `QueueFull`.
    """

    def __init__(
        self,
        model: Backend,
        max_sequences: int = 16,
        speculate: Speculate = "auto",
        draft_model: Backend | None = None,
        reuse_prefix: bool = True,
        *,
        max_waiting: int = MAX_WAITING,
        costs: Costs | None = None,
    ) -> None:
        self._runner = Runner(
            model,
            speculate,
            draft_model,
            costs,
            max_sequences=max_sequences,
            max_waiting=max_waiting,
            reuse_prefix=reuse_prefix,
        )

    def generate(
        self,
        prompts: Iterable[Prompt],
        settings: Settings | Sequence[Settings | None] | None = None,
        seeds: int | Sequence[int | None] | None = None,
        max_tokens: int | Sequence[int] = 256,
        *,
        constraints: Sequence[Constraint | Sequence[Constraint] | None] | None = None,
        **options: Unpack[Options],
    ) -> list[Generation]:
        """Continues each prompt to its end, and returns the results in order.

        `settings`, `seeds`, `max_tokens`, `cache_salt` and `prediction` are one value, or one for
        each prompt. The first prompt keeps a single seed, and the others derive theirs from it.
        `constraints` has a `constraint` for each prompt. The options are those of
        `tokendraw.stream`. A bad argument raises before any work. A request that fails later has
        the reason "error".
        """
        streams = self._submit(prompts, settings, seeds, max_tokens, constraints, options, False)
        try:
            return [stream._result() for stream in streams]
        finally:
            for stream in streams:
                stream.close()

    def streams(
        self,
        prompts: Iterable[Prompt],
        settings: Settings | Sequence[Settings | None] | None = None,
        seeds: int | Sequence[int | None] | None = None,
        max_tokens: int | Sequence[int] = 256,
        *,
        constraints: Sequence[Constraint | Sequence[Constraint] | None] | None = None,
        **options: Unpack[Options],
    ) -> list[Stream]:
        """As `generate`, with a stream for each prompt. To the scheduler they are one call."""
        return self._submit(prompts, settings, seeds, max_tokens, constraints, options, True)

    def _submit(
        self,
        prompts: Iterable[Prompt],
        settings: Any,
        seeds: Any,
        max_tokens: Any,
        constraints: Any,
        given: Options,
        is_stream: bool,
    ) -> list[Stream]:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a list of prompts, got {type(prompts).__name__}")
        prompts = list(prompts)
        if is_chat(prompts) and "role" in prompts[0]:
            raise TypeError("prompts must be a list of prompts, got one chat: put it in a list")
        options: dict[str, Any] = dict(given)
        if "seed" in options:
            raise TypeError("unexpected keyword argument 'seed': for a list of prompts it is seeds")
        count = len(prompts)
        if salts := _for_each("cache_salt", options.get("cache_salt"), count):
            del options["cache_salt"]
        if predictions := _predictions(options.get("prediction"), count):
            del options["prediction"]
        maker = self._runner.read_options(options)
        if len(maker.constraints) == count > 1:
            raise ValueError(
                f"constraint has as many items as there are prompts, {count}, so it is unclear: "
                "give constraints=[a, b] for one each, or constraints=[[a, b], [a, b]] for all"
            )
        if (
            own := _for_each("constraints", constraints, count)
        ) is None and constraints is not None:
            raise TypeError("constraints must have one item for each prompt: else give constraint")
        arguments = zip(
            prompts,
            _for_each("settings", settings, count) or [settings] * count,
            _seeds(seeds, count),
            _for_each("max_tokens", max_tokens, count) or [max_tokens] * count,
            own or [None] * count,
            salts or [None] * count,
            predictions or [None] * count,
            strict=True,
        )
        requests: list[_native.NewRequest] = []
        try:
            requests.extend(maker.make(*each) for each in arguments)
        except (TypeError, ValueError) as error:
            error.add_note(f"This is about prompts[{len(requests)}].")
            raise
        return Stream._submit(self._runner, requests, options, is_stream)

    def stream(
        self,
        prompt: Prompt,
        settings: Settings | None = None,
        seed: int | None = None,
        max_tokens: int = 256,
        **options: Unpack[Options],
    ) -> Stream:
        """Continues `prompt` chunk by chunk. It joins the next pass, whoever asks for that."""
        request = self._runner.read_options(options).make(prompt, settings, seed, max_tokens)
        return Stream._submit(self._runner, [request], options, is_stream=True)[0]

    def score(
        self,
        pairs: Iterable[tuple[Prompt, Part]],
        *,
        batch_tokens: int = BATCH_TOKENS,
        progress: Progress = None,
        per_token: bool = False,
        temperature: float = 1.0,
    ) -> list[Any]:
        """As `tokendraw.score`. Its passes take turns with those of the engine's requests."""
        model = self._runner.model.backend
        return score(
            model,
            pairs,
            batch_tokens=batch_tokens,
            progress=progress,
            per_token=per_token,
            temperature=temperature,
        )

    def clear_cache(self) -> None:
        """Empties the KV caches of the model and the draft model, for every engine that uses them.

        Running requests feed their texts again. The drafter and the timings stay.
        """
        self._runner.native.clear_cache()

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
