"""Reading one request's text as it comes."""

import time
from collections.abc import Mapping
from typing import Any, Self, Unpack

from .. import _native
from .._sampling.settings import Settings
from .._text.prompts import Prompt
from ..backends._protocol import Backend
from .results import Chunk, FinishReason, Generation, Stats, whole_calls
from .runner import Costs, Options, Runner, Speculate


class Stream:
    """The chunks of one text, for `for` or `async for`. `tokendraw.stream` describes its arguments.

    `stats`, `seed` and `watermarked` can be read at any time, and `finish_reason` once it has
    ended. Closing it, leaving its `with` block or dropping it gives up the rest of the text.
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
        *,
        costs: Costs | None = None,
        **options: Unpack[Options],
    ) -> None:
        runner = Runner(model, speculate, draft_model, costs, for_call=options)
        request = runner.read_options(options).make(prompt, settings, seed, max_tokens)
        self._begin(runner, request, runner.submit([request], options, True)[0], options)

    @classmethod
    def _submit(
        cls,
        runner: Runner,
        requests: list[_native.NewRequest],
        options: Mapping[str, Any],
        is_stream: bool,
    ) -> list[Self]:
        streams = [cls.__new__(cls) for _ in requests]
        handles = runner.submit(requests, options, is_stream)
        for stream, request, handle in zip(streams, requests, handles, strict=True):
            stream._begin(runner, request, handle, options)
        return streams

    def _begin(
        self,
        runner: Runner,
        request: _native.NewRequest,
        handle: _native.RequestHandle,
        options: Mapping[str, Any],
    ) -> None:
        self._runner: Runner | None = runner
        self._handle, self._clock = handle, options.get("clock", time.perf_counter)
        self._was_cancelled = False
        self.seed: int = request.seed
        self.watermarked: bool = request.watermarked
        self.stats = Stats(prompt_tokens=request.prompt_tokens, reason=runner.native.reason)
        self.finish_reason: FinishReason | None = None if request.has_room else "length"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        self._wait(until_finished=False)
        if chunk := self._take():
            return chunk
        self._raise_error(wrapped=(StopIteration,))
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        # It takes long to import, and is loaded by now.
        import asyncio

        if self._was_cancelled:
            raise RuntimeError("the stream ended early, when a task that awaited it was cancelled")
        try:
            while (runner := self._runner) and not self._handle.has_output:
                await asyncio.wrap_future(runner.worker.output_of(self._handle, self._clock))
        except BaseException as error:
            # A timeout cancels too, and reading on must not look like the text's own end.
            self._was_cancelled = isinstance(error, asyncio.CancelledError)
            self.close()
            raise
        if chunk := self._take():
            return chunk
        self._raise_error(
            wrapped=(StopIteration, StopAsyncIteration, asyncio.CancelledError, SystemExit)
        )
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
        if hasattr(self, "_handle"):
            self.close()

    def close(self) -> None:
        """Gives up the rest of the text."""
        runner, self._runner = self._runner, None
        self._handle.abort()
        if runner:
            runner.native.prune()

    def _wait(self, until_finished: bool) -> None:
        handle, runner = self._handle, self._runner
        try:
            while runner and not (handle.is_finished if until_finished else handle.has_output):
                runner.native.step(handle, until_finished, self._clock)
        except BaseException:
            self.close()
            raise

    def _take(self) -> Chunk | None:
        self._handle.update(self.stats)
        if (fields := self._handle.take()) is None:
            return None
        if reason := fields["finish_reason"]:
            self.finish_reason = reason
            self.close()
        return Chunk(**fields)

    def _take_error(self) -> BaseException | None:
        if (error := self._handle.take_error()) is not None:
            self.finish_reason = "error"
            self.close()
        return error

    def _raise_error(self, wrapped: tuple[type[BaseException], ...]) -> None:
        """As they are, those that are `wrapped` would end the reader's loop or task in silence."""
        if isinstance(error := self._take_error(), wrapped):
            raise RuntimeError(f"the model or a callback raised {type(error).__name__}") from error
        if error is not None:
            raise error

    def _result(self) -> Generation:
        """The whole text. If the request failed, it is the text up to there."""
        self._wait(until_finished=True)
        chunks, error = list(iter(self._take, None)), self._take_error()
        return Generation(
            tokens=[token for chunk in chunks for token in chunk.tokens],
            text="".join(chunk.text for chunk in chunks),
            finish_reason=self.finish_reason or "length",
            stats=self.stats,
            seed=self.seed,
            watermarked=self.watermarked,
            logprobs=[report for chunk in chunks for report in chunk.logprobs],
            error=error,
            reasoning="".join(chunk.reasoning for chunk in chunks),
            content="".join(chunk.content for chunk in chunks),
            tool_calls=whole_calls(piece for chunk in chunks for piece in chunk.tool_calls),
        )
