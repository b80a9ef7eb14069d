"""A request's arguments, checked against the model and filled in from it."""

from collections.abc import Sequence

from .. import _native
from .._known import vocabulary_of
from .._native import Sampler
from .._sampling.settings import Settings
from ..backends._protocol import Backend, check_backend_type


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


def stop_strings(model: Backend, stop: str | Sequence[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(text, str) for text in stops):
        raise TypeError(f"stop must be a string or a list of them, got {stop!r}")
    if "" in stops:
        raise ValueError("stop must not hold an empty string")
    if stops and model.tokenizer is None:
        raise ValueError("the model has no tokenizer, so it cannot have stop strings")
    return stops
