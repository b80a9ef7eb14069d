"""llama-cpp-python's `Llama`, with our sampler in place of llama.cpp's chain.

Its loop, cache, stop strings and chat formats stay. It asks `_init_sampler` for an object with a
`sample` method at the start of each request, and that is where ours goes in.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._engine.model import Model
from .._extras import require
from .._native import Logprobs, Sampler, Watermark
from .._sampling.settings import Settings
from ..backends._llamacpp.gguf import GgufTokenizer
from ..grammar import gbnf

_api = require("llama_cpp", "llamacpp")

# `Llama`'s own order, with the stages that it lacks where llama-server has them.
_ORDER = (
    "penalties", "dry", "top_n_sigma", "top_k", "typical", "top_p", "min_p", "epsilon", "eta",
    "xtc", "temperature",
)  # fmt: skip
_SAME_MEANING = ("repeat_penalty", "frequency_penalty", "presence_penalty")


@dataclass(frozen=True)
class _Extras:
    """What a call asks of the sampler, beyond what `Llama` passes down to it."""

    settings: Settings | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    reports: deque[Logprobs] = field(default_factory=deque)


class _Vocabulary:
    """As much of a backend as grammars and token tables need."""

    def __init__(self, llama: Any) -> None:
        self.tokenizer = GgufTokenizer(SimpleNamespace(api=_api, model=llama.model))
        self.vocab_size, self.context_length = llama.n_vocab(), None
        tokens, vocab = range(self.vocab_size), self.tokenizer.vocab
        self.eos_tokens = [token for token in tokens if _api.llama_vocab_is_eog(vocab, token)]


def _settings(given: dict[str, Any], window: int, ends: list[int], extras: _Extras) -> Settings:
    """What `Llama`'s own chain would do with these arguments, and then the caller's changes."""
    own = {name: given[name] for name in _SAME_MEANING}
    own |= {"penalty_window": max(window, 0), "prompt_counts_for": ("dry",)}
    if given["temp"] > 0 and given["mirostat_mode"] in (1, 2):
        own |= {name: given[name] for name in ("mirostat_tau", "mirostat_eta")}
        own["mirostat"] = given["mirostat_mode"]
    elif not given["temp"] < 0:
        own |= {name: given[name] for name in ("top_p", "min_p")}
        own |= {"temperature": given["temp"], "top_k": max(given["top_k"], 0)}
        own["tail_free"] = given["tfs_z"]
        # Typical sampling can remove the best token, which a greedy `Llama` never does.
        own["typical_p"] = given["typical_p"] if given["temp"] else 1.0
    own |= {"order": _ORDER, "eos_tokens": ends}
    default, added = Settings(), extras.settings or Settings()
    names = (each.name for each in fields(Settings))
    own |= {n: getattr(added, n) for n in names if getattr(added, n) != getattr(default, n)}
    own["logit_bias"] = extras.logit_bias | {**added.logit_bias}
    return Settings(**own)


class _RequestSampler:
    def __init__(self, llama: Any, given: dict[str, Any]) -> None:
        self._llama, self._extras = weakref.proxy(llama), llama._extras
        self._model, self._processors = llama._vocabulary, given["logits_processor"] or ()
        ends, grammar = self._model.eos_tokens, given["grammar"]
        self._settings = _settings(given, llama.last_n_tokens_size, ends, self._extras)
        if isinstance(grammar, _api.LlamaGrammar):
            grammar = gbnf(grammar._grammar, canonical=False)
        elif grammar is not None and not hasattr(grammar, "start"):
            kind = type(grammar).__name__
            raise TypeError(f"grammar must be a LlamaGrammar or a tokendraw grammar, got {kind}")
        self._grammar = None if grammar is None else grammar.start(self._model, ends)
        seed = llama._seed % 2**32 if llama._seed < 0 else llama._seed
        self._seed = None if seed == _api.LLAMA_DEFAULT_SEED else seed
        self._sampler: Sampler | None = None

    def _following(self, text: Any) -> Sampler:
        """The sampler, once it has read the prompt and any tokens that the caller sent in."""
        if self._sampler is None or self._sampler.position > len(text):
            settings, model = self._settings, self._model
            reads_text = settings.dry_multiplier or settings.reasoning_budget is not None
            vocabulary = Model(model).tables.vocabulary(model.tokenizer) if reads_text else None
            self._sampler = Sampler(
                settings, self._seed, text, vocabulary, watermark=self._llama._watermark
            )
        self._sampler.accept(text[self._sampler.position :])
        return self._sampler

    def sample(self, context: Any, row_index: int) -> int:
        """`row_index` counts back from the last token that was run."""
        llama, extras, ends = self._llama, self._extras, self._model.eos_tokens
        text = llama.input_ids[: llama.n_tokens + row_index + 1]
        sampler, pointer = self._following(text), context.get_logits_ith(row_index)
        if not pointer:
            raise ValueError("llama.cpp has no logits for this token: evaluate it first")
        row = processed = np.ctypeslib.as_array(pointer, (self._model.vocab_size,))
        if sampler.looping and ends:
            return int(ends[0])
        for processor in self._processors:
            processed = processor(text, np.array(processed, np.float32))
        token = sampler.sample(processed, self._grammar.mask([]) if self._grammar else None)
        if token in self._settings.stop_tokens and ends:
            return int(ends[0])
        if token not in ends and self._grammar:
            self._grammar.accept([token])
        if token not in ends and extras.top_logprobs is not None:
            extras.reports.append(_report(row, token, extras.top_logprobs))
        return token


def _report(row: Any, token: int, top: int) -> Logprobs:
    """The model's own logprobs, which ignore the mask that picks `token`."""
    only = np.zeros(len(row) // 32 + 1, np.uint32)
    only[token // 32] = 1 << token % 32
    return Sampler(Settings(), 0).sample_with_logprobs(row, top, "raw", only.view(np.int32))


class Llama(_api.Llama):  # type: ignore[misc, name-defined]
    """`llama_cpp.Llama`, with the same arguments, on tokendraw's sampler and grammars.

    It takes `settings=` too, here and in each call. Those of its fields that are not at their
    defaults are added to the call's own arguments, or replace them. A `watermark` marks every text.
    """

    def __init__(
        self,
        *arguments: Any,
        settings: Settings | None = None,
        watermark: Watermark | None = None,
        **options: Any,
    ) -> None:
        # A wrong type is refused before the model is loaded.
        Sampler(Settings(), 0, watermark=watermark)
        self._extras, self._watermark = _Extras(_checked(settings)), watermark
        super().__init__(*arguments, **options)
        # A chat handler skips the places of an image, which would keep what memory held before.
        self.input_ids.fill(0)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "settings": self._extras.settings,
            "watermark": self._watermark,
        }

    @cached_property
    def _vocabulary(self) -> _Vocabulary:
        return _Vocabulary(self)

    def _init_sampler(self, **given: Any) -> _RequestSampler:
        if not given["penalize_nl"]:
            warnings.warn("penalize_nl has no effect, as in llama_cpp.Llama", stacklevel=3)
        return _RequestSampler(self, given)

    def _with(self, extras: _Extras, call: Callable[[], Any]) -> Any:
        """Has `extras` in force for the call, and for each step of it if it is a stream."""

        def step(work: Callable[[], Any]) -> Any:
            outer, self._extras = self._extras, extras
            try:
                return work()
            finally:
                self._extras = outer

        def stream(chunks: Iterator[Any]) -> Iterator[Any]:
            while (chunk := step(lambda: next(chunks, None))) is not None:
                yield chunk

        result = step(call)
        return stream(result) if isinstance(result, Iterator) else result

    def _call(self, name: str, settings: Settings | None, arguments: Any, options: Any) -> Any:
        method = getattr(super(), name)
        extras = self._extras if settings is None else _Extras(_checked(settings))
        return self._with(extras, lambda: method(*arguments, **options))

    def __call__(self, *arguments: Any, settings: Settings | None = None, **options: Any) -> Any:
        """Completes a prompt."""
        return self._call("__call__", settings, arguments, options)

    def create_completion(
        self, *arguments: Any, settings: Settings | None = None, **options: Any
    ) -> Any:
        """Completes a prompt."""
        return self._call("create_completion", settings, arguments, options)

    def create_chat_completion(
        self, *arguments: Any, settings: Settings | None = None, **options: Any
    ) -> Any:
        """Answers a chat."""
        return self._call("create_chat_completion", settings, arguments, options)

    def _create_completion(self, *, logit_bias: Any = None, **options: Any) -> Any:
        """`Llama` would copy each row for a bias, and sort it in Python for logprobs."""
        # The logprobs of an echoed prompt come from the rows that `Llama` has stored.
        top = None if options.get("echo") else options.pop("logprobs", None)
        bias = {int(token): float(value) for token, value in (logit_bias or {}).items()}
        extras = replace(self._extras, logit_bias=bias, top_logprobs=top, reports=deque())
        complete = super()._create_completion
        chunks = self._with(extras, lambda: complete(**options))
        return chunks if top is None else self._with_logprobs(chunks, extras.reports, options)

    def _with_logprobs(self, chunks: Any, reports: deque[Logprobs], options: Any) -> Iterator[Any]:
        """A streamed chunk gets the reports of the tokens that begin in its text."""
        pieces, reported, unreported = self._vocabulary.tokenizer.token_bytes(), b"", 0

        def spelt(token: int) -> str:
            return pieces[token].decode(errors="ignore")

        for chunk in chunks:
            choice, own, offsets = chunk["choices"][0], [], []
            unreported += len(choice["text"].encode())
            while reports and (unreported > 0 or not options.get("stream")):
                own.append(reports.popleft())
                offsets.append(len(options["prompt"]) + len(reported.decode(errors="ignore")))
                piece = self.detokenize([own[-1].token])
                reported, unreported = reported + piece, unreported - len(piece)
            if own or not options.get("stream"):
                choice["logprobs"] = {
                    "tokens": [spelt(each.token) for each in own],
                    "text_offset": offsets,
                    "token_logprobs": [each.logprob for each in own],
                    "top_logprobs": [
                        dict(zip(map(spelt, each.top_tokens), each.top_logprobs, strict=True))
                        | {spelt(each.token): each.logprob}
                        for each in own
                    ],
                }
            yield chunk


def _checked(settings: object) -> Settings | None:
    if not isinstance(settings, Settings | None):
        raise TypeError(f"settings must be a tokendraw.Settings, got {type(settings).__name__}")
    return settings
