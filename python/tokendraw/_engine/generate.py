"""The decode loop: draft, forward, verify, keep."""

import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Self, TypedDict, Unpack

from .. import _native
from .._cursor import Clock, Cursor
from .._native import Draft, Verified
from .._sampling.settings import Settings, end_tokens
from .._speculation.modes import Speculate, choose_speculator
from .._speculation.speculators import Proposal, Speculator
from .._text.stream import TextStream
from ..backends._protocol import Backend
from .arguments import make_sampler, prompt_ids, stop_strings
from .constraint import Constraint
from .results import Chunk, FinishReason, Generation, Stats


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
        self._reader = TextStream(model.tokenizer, self._text, stop_strings(model, stop))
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


class Options(TypedDict, total=False):
    """The keyword arguments that `stream` and `generate` pass on to `Stream`."""

    stop: str | Sequence[str] | None
    constraint: Constraint | None
    logprobs: int | None
    logprob_mode: str
    rule: str
    width: int | None
    clock: Clock


def stream(
    model: Backend,
    prompt: str | Sequence[int],
    settings: Settings | None = None,
    seed: int | None = None,
    max_tokens: int = 256,
    speculate: Speculate = "auto",
    draft_model: Backend | None = None,
    **options: Unpack[Options],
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
    **options: Unpack[Options],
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
