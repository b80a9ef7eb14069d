"""Reading one request's text as it comes."""

from typing import Any, Self, Unpack

from .. import _native
from .._sampling.settings import Settings
from .._speculation.modes import Speculate
from .._text.prompts import Prompt
from ..backends._protocol import Backend
from .results import Chunk, FinishReason, Generation, Stats
from .runner import Clock, Options, Runner


class Stream:
    """The chunks of one text, for `for` or `async for`. `tokendraw.stream` describes its arguments.

    `stats` and `seed` can be read at any time, and `finish_reason` once it has ended. Closing it,
    leaving its `with` block or dropping it gives up the rest of the text.
    """

    def __init__(
        self,
        model: Backend,
        prompt: Prompt,
        settings: Settings | None = None,
        seed: int | None = None,
        max_tokens: int = 256,
        speculate: Speculate = "auto",
        draft_model: Backend | None = None,
        **options: Unpack[Options],
    ) -> None:
        runner = Runner(model, speculate, draft_model, is_default=True)
        maker, clock = runner.read_options(dict(options))
        request = maker.make(prompt, settings, seed, max_tokens)
        self._begin(runner, request, runner.native.submit([request], True)[0], clock)

    @classmethod
    def _submit(
        cls, runner: Runner, requests: list[_native.NewRequest], clock: Clock, is_stream: bool
    ) -> list[Self]:
        streams = [cls.__new__(cls) for _ in requests]
        tickets = runner.native.submit(requests, is_stream)
        for stream, request, ticket in zip(streams, requests, tickets, strict=True):
            stream._begin(runner, request, ticket, clock)
        return streams

    def _begin(
        self, runner: Runner, request: _native.NewRequest, ticket: _native.Ticket, clock: Clock
    ) -> None:
        self._runner: Runner | None = runner
        self._ticket, self._clock = ticket, clock
        self._was_cancelled = False
        self.seed: int = request.seed
        self.stats = Stats(prompt_tokens=request.prompt_tokens, reason=runner.reason)
        self.finish_reason: FinishReason | None = None if request.has_room else "length"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        self._wait(until_over=False)
        if chunk := self._take():
            return chunk
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        # It takes long to import, and is loaded by now.
        import asyncio

        if self._was_cancelled:
            raise RuntimeError("the stream ended early, when a task that awaited it was cancelled")
        try:
            while (runner := self._runner) and not self._ticket.has_news:
                step = runner.step_in_thread(self._ticket, self._clock)
                await asyncio.shield(asyncio.wrap_future(step))
        except BaseException as error:
            # A timeout cancels too, and reading on must not look like the text's own end.
            self._was_cancelled = isinstance(error, asyncio.CancelledError)
            self.close()
            raise
        if chunk := self._take():
            return chunk
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: Any) -> None:
        self.close()

    def __del__(self) -> None:
        # The constructor may have raised.
        if hasattr(self, "_ticket"):
            self.close()

    def close(self) -> None:
        """Gives up the rest of the text."""
        runner, self._runner = self._runner, None
        self._ticket.give_up()
        if runner:
            runner.native.prune()

    def _wait(self, until_over: bool) -> None:
        ticket, runner = self._ticket, self._runner
        try:
            while runner and not (ticket.is_over if until_over else ticket.has_news):
                runner.native.step(ticket, until_over, self._clock)
        except BaseException:
            self.close()
            raise

    def _take(self) -> Chunk | None:
        self._ticket.update(self.stats)
        try:
            fields = self._ticket.take()
        except BaseException as error:
            self.finish_reason, self._runner = "error", None
            if isinstance(error, StopIteration | StopAsyncIteration):
                # As it is, it would end the reader's loop in silence.
                raise RuntimeError(
                    f"the model or a callback raised {type(error).__name__}"
                ) from error
            raise
        if fields is None:
            return None
        tokens, text, drafted, logprobs, reason = fields
        if reason:
            self.finish_reason, self._runner = reason, None
        return Chunk(
            tokens=tokens, text=text, drafted=drafted, logprobs=logprobs, finish_reason=reason
        )

    def _result(self) -> Generation:
        """The whole text. If the request failed, it is the text up to there."""
        self._wait(until_over=True)
        chunks, error = [], None
        try:
            while chunk := self._take():
                chunks.append(chunk)
        except Exception as failure:
            error = failure
        return Generation(
            tokens=[token for chunk in chunks for token in chunk.tokens],
            text="".join(chunk.text for chunk in chunks),
            finish_reason=self.finish_reason or "length",
            stats=self.stats,
            seed=self.seed,
            logprobs=[report for chunk in chunks for report in chunk.logprobs],
            error=error,
        )
