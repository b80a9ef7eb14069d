"""Text for a stream of tokens that never shows a part of a character or of a stop string."""

from collections.abc import Sequence

from .tokenizer import Tokenizer

_PARTIAL = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    def __init__(
        self, tokenizer: Tokenizer | None, prompt: list[int], stops: Sequence[str]
    ) -> None:
        self._decode = tokenizer.decode if tokenizer is not None else lambda _: ""
        self._stops = stops
        # A token's text depends on those before it, so a few are decoded again as context.
        self._window = prompt[-4:] if _PARTIAL not in self._decode(prompt[-4:]) else []
        self._context = len(self._window)
        self._seen = len(self._decode(self._window))
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """Returns the text that is now safe to show, and sets `stopped` at a stop string."""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_PARTIAL)
        self._held += whole[self._seen :]
        self._seen = max(self._seen, len(whole))
        if whole == text:
            del self._window[: self._context]
            self._context, self._seen = len(self._window), len(self._decode(self._window))
        return self._release(keep_back=True)

    def flush(self) -> str:
        """The rest, at the end of the text. A last character that was cut off is dropped."""
        return "" if self.stopped else self._release(keep_back=False)

    def _release(self, keep_back: bool) -> str:
        held = self._held
        found = [
            (place + len(stop), place) for stop in self._stops if (place := held.find(stop)) >= 0
        ]
        if found:
            self.stopped = True
            return held[: min(found)[1]]
        starts = (
            place
            for place in range(len(held))
            if any(stop.startswith(held[place:]) for stop in self._stops)
        )
        end = next(starts, len(held)) if keep_back else len(held)
        self._held = held[end:]
        return held[:end]
