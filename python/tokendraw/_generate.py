"""The decode loop: draft, forward, verify, keep."""

import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Self

from . import _native
from ._constraint import Constraint
from ._cursor import Clock, Cursor
from ._known import check_backend_type, vocabulary_of
from ._modes import Speculate, choose_speculator
from ._native import Draft, Sampler, Verified
from ._results import Chunk, FinishReason, Generation, Stats
from ._settings import Settings, end_tokens
from ._speculators import Proposal, Speculator
from ._text import TextStream
from .backends._protocol import Backend


def prompt_ids(model: Backend, prompt: str | Sequence[int]) -> list[int]:
    check_backend_type("model", model)
    if isinstance(prompt, str):
        if model.tokenizer is None:
            raise ValueError("the model has no tokenizer, so prompt must be token ids")
        prompt.encode()  # Names a lone surrogate, which a tokenizer would not.
        prompt = model.tokenizer.encode(prompt)
    ids = _native.checked_ids("prompt", prompt)
    if not ids and getattr(model.tokenizer, "bos_token_id", None) is not None:
        ids = [model.tokenizer.bos_token_id]  # type: ignore[union-attr]
    if not ids:
        raise ValueError("prompt must have at least one token, got none")
    if model.context_length is not None and len(ids) > model.context_length:
        raise ValueError(
            f"prompt has {len(ids)} tokens, and the model's context holds {model.context_length}"
        )
    return ids


def make_sampler(
    model: Backend, prompt: list[int], settings: Settings | None, seed: int | None
) -> Sampler:
    """A sampler whose settings take from the model what they leave open."""
    settings = Settings() if settings is None else settings
    if not isinstance(settings, Settings):
        raise TypeError(f"settings must be a tokendraw.Settings, got {type(settings).__name__}")
    vocab_size = min(settings.vocab_size or model.vocab_size, model.vocab_size)
    model_ends = [token for token in model.eos_tokens if token < vocab_size]
    settings = settings.replace(
        vocab_size=vocab_size,
        eos_tokens=model_ends if settings.eos_tokens is None else settings.eos_tokens,
    )
    has_texts = settings.dry_multiplier and any(
        isinstance(breaker, str) for breaker in settings.dry_breakers
    )
    return Sampler(settings, seed, prompt, vocabulary_of(model) if has_texts else None)


def _stop_strings(model: Backend, stop: str | Sequence[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(text, str) for text in stops):
        raise TypeError(f"stop must be a string or a list of them, got {stop!r}")
    if "" in stops:
        raise ValueError("stop must not hold an empty string")
    if stops and model.tokenizer is None:
        raise ValueError("the model has no tokenizer, so it cannot have stop strings")
    return stops


class Stream:
    """An iterator over the chunks of one text. `tokendraw.stream` describes its arguments.

    `stats` and `seed` can be read at any time, and `finish_reason` once it has ended. Streams on
    one model may run side by side, but each change of turn feeds that text to the model again.
    """

    def __init__(
        self,
        model: Backend,
        prompt: str | Sequence[int],
        settings: Settings | None = None,
        seed: int | None = None,
        max_tokens: int = 256,
        speculate: Speculate = "auto",
        draft_model: Backend | None = None,
        *,
        stop: str | Sequence[str] | None = None,
        constraint: Constraint | None = None,
        logprobs: int | None = None,
        logprob_mode: str = "raw",
        rule: str = "match",
        width: int | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self._text = prompt_ids(model, prompt)
        self._sampler = make_sampler(model, self._text, settings, seed)
        self._ends = end_tokens(self._sampler.settings)
        limit = len(self._text) + _native.checked_count("max_tokens", max_tokens)
        self._limit = min(limit, model.context_length or limit, _native.MAX_HISTORY)
        self._reader = TextStream(model.tokenizer, self._text, _stop_strings(model, stop))
        self._grammar = None if constraint is None else constraint.start(model, self._ends)
        self._reports: dict[str, Any] = {"logprobs": logprobs, "mode": logprob_mode}
        # Verifying nothing checks these arguments now, before anything is changed.
        self._sampler.verify([None], (), max_tokens=0, **self._reports)
        self._speculator, reason = choose_speculator(
            model, self._text, self._sampler, speculate, draft_model, rule, width, clock
        )
        self._cursor, self._clock = Cursor(model, clock), clock
        self.seed: int = self._sampler.seed
        self.stats = Stats(reason=reason)
        self.finish_reason: FinishReason | None = (
            "length" if len(self._text) == self._limit else None
        )
        self._chunks = self._run()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def close(self) -> None:
        """Gives up the rest of the text."""
        self._chunks.close()

    def _run(self) -> Generator[Chunk, None, None]:
        speculator = self._speculator or Speculator()
        while self.finish_reason is None:
            start = self._clock()
            proposal, verified = self._step(speculator)
            chunks = list(self._emit(proposal, verified))
            if self.finish_reason is not None:
                speculator.finish()
            self.stats.steps += 1
            self.stats.drafted.update(proposal.sources)
            self.stats.seconds += self._clock() - start
            self.stats.backend_seconds = self._cursor.seconds
            self.stats.draft_model_seconds = speculator.model_seconds
            yield from chunks

    def _step(self, speculator: Speculator) -> tuple[Proposal, Verified]:
        text, cursor, grammar = self._text, self._cursor, self._grammar
        remaining = self._limit - len(text)
        forced = list(grammar.forced())[: remaining - 1] if grammar and self._speculator else []
        if forced:
            proposal = Proposal(Draft(forced), ["grammar"] * len(forced))
        else:
            proposal = speculator.propose(text, remaining - 1, cursor.takes_trees(text))
        with cursor.known.lock:
            start = self._clock()
            rows = cursor.forward(text, proposal.draft)
            masks = grammar.mask if grammar else None
            verified = self._sampler.verify(
                rows,
                proposal.draft,
                proposal.distributions,
                proposal.rule,
                remaining,
                masks,
                **self._reports,
            )
            text += verified.tokens
            speculator.learn(text, proposal, rows, verified)
            cursor.keep(verified.path)
            cursor.record_cost(proposal.draft, self._clock() - start)
        if grammar:
            grammar.accept([token for token in verified.tokens if token not in self._ends])
        return proposal, verified

    def _emit(self, proposal: Proposal, verified: Verified) -> Iterator[Chunk]:
        """The accepted tokens and then the target's own, up to whatever ends the text."""
        tokens, path, reports = verified.tokens, verified.path, verified.logprobs
        first, shown = 0, ""
        for count, token in enumerate(tokens, 1):
            shown += "" if token in self._ends else self._reader.push(token)
            if token in self._ends or self._reader.stopped:
                self.finish_reason = "stop"
            elif count == len(tokens) and len(self._text) == self._limit:
                self.finish_reason = "length"
            self.stats.tokens += 1
            self.stats.accepted.update(proposal.sources[node] for node in path[count - 1 : count])
            if self.finish_reason or count in (len(path), len(tokens)):
                shown += self._reader.flush() if self.finish_reason else ""
                yield Chunk(
                    tokens=tokens[first:count],
                    text=shown,
                    drafted=count <= len(path),
                    logprobs=reports[first:count],
                    finish_reason=self.finish_reason,
                )
                first, shown = count, ""
            if self.finish_reason:
                return


def stream(
    model: Backend,
    prompt: str | Sequence[int],
    settings: Settings | None = None,
    seed: int | None = None,
    max_tokens: int = 256,
    speculate: Speculate = "auto",
    draft_model: Backend | None = None,
    **options: Any,
) -> Stream:
    """Continues `prompt`, which is text or ids and gets no chat template, chunk by chunk.

    `speculate` is "off", "auto", "pool", "model", "ouroboros", or a pool, a drafter or an
    `Ouroboros` to reuse. The options are:

    - `stop`: a string, or several, at which the text ends.
    - `constraint`: a grammar, such as `tokendraw.grammar.json_schema(...)`.
    - `logprobs` and `logprob_mode`: report on each token, with that many of the likeliest.
    - `rule`: "match", or with `speculate="model"` also "rejection" or "block".
    - `width`: a fixed number of draft nodes, in place of sizing by the clock.
    - `clock`: a function that gives the time in seconds.
    """
    return Stream(model, prompt, settings, seed, max_tokens, speculate, draft_model, **options)


def generate(
    model: Backend,
    prompt: str | Sequence[int],
    settings: Settings | None = None,
    seed: int | None = None,
    max_tokens: int = 256,
    speculate: Speculate = "auto",
    draft_model: Backend | None = None,
    **options: Any,
) -> Generation:
    """Continues `prompt` to its end. The arguments are those of `stream`."""
    run = Stream(model, prompt, settings, seed, max_tokens, speculate, draft_model, **options)
    chunks = list(run)
    return Generation(
        tokens=[token for chunk in chunks for token in chunk.tokens],
        text="".join(chunk.text for chunk in chunks),
        finish_reason=run.finish_reason or "length",
        stats=run.stats,
        seed=run.seed,
        logprobs=[report for chunk in chunks for report in chunk.logprobs],
    )
