"""The sampler's settings. The core validates them; this class holds them and keeps them frozen."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from .. import _native
from .._text.tables import TokenTables
from .._text.tokenizer import Tokenizer

_PICKLE_VERSION = 3
DEFAULT_ORDER = (
    "penalties", "dry", "temperature", "top_n_sigma", "top_k", "top_p", "min_p", "typical",
    "epsilon", "eta", "xtc",
)  # fmt: skip


class _Bias(Mapping[int, float]):
    """A read-only mapping that, unlike a mapping proxy, can be hashed and copied."""

    def __init__(self, pairs: Mapping[int, float] | Iterable[tuple[int, float]] = ()) -> None:
        self._biases = dict(pairs)

    def __getitem__(self, token: int) -> float:
        return self._biases[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self._biases)

    def __len__(self) -> int:
        return len(self._biases)

    def __hash__(self) -> int:
        return hash(frozenset(self._biases.items()))

    def __repr__(self) -> str:
        return repr(self._biases)


class _Stored(tuple[Any, ...]):
    """A list from a pickle. It was accepted once, so no later limit applies to it."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    """How to sample: frozen, validated once, picklable, and safe to share.

    Every default is neutral, so `Settings()` samples the model's own distribution. The mask, bias
    and bans apply first, and then the stages in `order`. docs/settings.md gives each rule.
    """

    temperature: float = 1.0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    top_n_sigma: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    min_keep: int = 1
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_window: int | None = None
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_window: int | None = None
    dry_breakers: Sequence[str | Sequence[int]] = ("\n", ":", '"', "*")
    prompt_counts_for: Sequence[str] = ("repeat", "dry")
    logit_bias: Mapping[int, float] = _Bias()
    banned_sequences: Sequence[Sequence[int]] = ()
    no_repeat_ngram: int = 0
    min_tokens: int = 0
    eos_tokens: Sequence[int] | None = None
    stop_tokens: Sequence[int] = ()
    vocab_size: int | None = None
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    adaptive_target: float | None = None
    adaptive_decay: float = 0.9
    order: Sequence[str] = DEFAULT_ORDER
    min_tokens_holds_stops: bool = False
    smoothing_factor: float = 0.0
    smoothing_curve: float = 1.0
    top_h: float | None = None
    tail_free: float = 1.0
    top_a: float = 0.0
    reasoning_budget: int | None = None
    reasoning_start: str | Sequence[int] = "<think>"
    reasoning_end: str | Sequence[int] = "</think>"
    reasoning_message: str | Sequence[int] = ""
    loop_repeats: int = 0
    loop_min_length: int = 1
    loop_max_length: int = 64

    def __post_init__(self) -> None:
        values = self.__dict__
        given: dict[str, Any] = {}
        stored: dict[str, Any] = {}
        for name, default in _DEFAULTS.items():
            if (value := values[name]) is None:
                values[name] = default
            elif value is not default:
                (stored if isinstance(value, _Stored | _Bias) else given)[name] = value
        self._hold(*_native.read_settings(given, stored))

    def _hold(self, plan: _native.Plan, fields: dict[str, Any]) -> None:
        if "logit_bias" in fields:
            fields = fields | {"logit_bias": _Bias(fields["logit_bias"])}
        self.__dict__.update(fields, _plan=plan)

    @classmethod
    def _of(cls, plan: _native.Plan, fields: dict[str, Any]) -> Self:
        """From what the core has checked already."""
        settings = object.__new__(cls)
        settings.__dict__.update(_DEFAULTS)
        settings._hold(plan, fields)
        return settings

    @classmethod
    def _preset(cls, dialect: str, params: Any, tokenizer: Any, fields: dict[str, Any]) -> Self:
        return cls(**_native.parse_settings(params, dialect, TokenTables(), tokenizer) | fields)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        changed = (name for name, default in _DEFAULTS.items() if getattr(self, name) != default)
        return f"Settings({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _DEFAULTS}
        fields |= {name: tuple(value) for name, value in fields.items() if type(value) is _Stored}
        return {"version": _PICKLE_VERSION, "fields": fields | {"logit_bias": {**self.logit_bias}}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise ValueError(
                f"the pickled settings have format version {state['version']}, "
                f"and this tokendraw reads up to {_PICKLE_VERSION}"
            )
        fields: dict[str, Any] = {
            name: _Stored(value) if value and type(value) is tuple else value
            for name, value in state["fields"].items()
        }
        fields["logit_bias"] = _Bias(fields.get("logit_bias", {}).items())
        self.__dict__.update(Settings(**fields).__dict__)

    @classmethod
    def from_llamacpp(
        cls, params: Any, *, tokenizer: Tokenizer | None = None, **fields: Any
    ) -> Self:
        """From a llama.cpp request body, with its defaults, order and penalty scope.

        `tokenizer` is needed only for texts in `logit_bias`. `fields` are ours, and come last.
        """
        return cls._preset("llamacpp", params, tokenizer, fields)

    @classmethod
    def from_transformers(cls, params: Any, **fields: Any) -> Self:
        """From a transformers `GenerationConfig` or its dict. `fields` are ours, and come last."""
        return cls._preset("transformers", params, None, fields)

    @classmethod
    def from_vllm(cls, params: Any, *, tokenizer: Tokenizer | None = None, **fields: Any) -> Self:
        """From a vLLM request body or `SamplingParams`.

        `tokenizer` is needed only for `bad_words`. `fields` are ours, and come last.
        """
        return cls._preset("vllm", params, tokenizer, fields)

    @classmethod
    def from_openai(cls, params: Any, **fields: Any) -> Self:
        """From an OpenAI request body, with vLLM's extensions. `fields` are ours, and come last."""
        return cls._preset("openai", params, None, fields)


def end_tokens(settings: Settings) -> list[int]:
    return [*(settings.eos_tokens or ()), *settings.stop_tokens]


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Settings)}
