"""Scoring continuations and prompts. The core plans and runs the passes; this file tokenises."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .. import _native
from .._text.prompts import Prompt, is_chat, listed_ids
from .._text.windows import check_texts, encode_text, longest_prompt
from ..backends._protocol import Backend, check_backend_type
from .model import Model
from .request import checked_flag

Part = str | Sequence[int]
IdPair = tuple[list[int], list[int]]
Progress = Callable[[int, int], object] | None
BATCH_TOKENS = 384


def _start_token(model: Backend, tokenizer: Any) -> list[int]:
    """What stands in for an empty context."""
    named = (getattr(tokenizer, name, None) for name in ("bos_token_id", "eos_token_id"))
    return [token for token in (*named, *model.eos_tokens) if token is not None][:1]


def tokenise_pair(model: Backend, name: str, pair: Any) -> IdPair:
    """Splits text as lm-eval does, so that scores can be compared with its own."""
    if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
        raise TypeError(f"{name} must be (context, continuation), got {pair!r:.80}")
    context, continuation = pair
    owner = Model(model)
    tokenizer = owner.tables.adapted(model.tokenizer)
    start = _start_token(model, tokenizer)
    # The last token is scored and never fed.
    longest = longest_prompt(model.context_length) + 1
    if is_chat(context) or isinstance(context, Mapping):
        context = owner.prompt_ids(context, longest, name)

    def ids(part: Part, is_context: bool) -> list[int]:
        if not isinstance(part, str):
            return listed_ids(name, part, longest)
        if tokenizer is None:
            raise ValueError(f"the model has no tokenizer, so {name} must be token ids")
        has_start = bool(start) and part.startswith(tokenizer.decode(start) or "\0")
        check_texts(name, [part])
        adds_start = is_context and not has_start
        return encode_text(tokenizer, name, part, longest, add_special_tokens=adds_start)

    if isinstance(context, str) and isinstance(continuation, str) and context:
        # Spaces move to the continuation, which gets the whole's tokens past the context's count.
        context_ids = ids(context.rstrip(), True)
        rest = ids(context + continuation, True)[len(context_ids) :]
        # A continuation that merges wholly into the context's last token would score as certain.
        return context_ids or start, rest or ids(continuation, False)
    continuation_ids = ids(continuation, False)
    if isinstance(context, str) and not context:
        repeats_start = isinstance(continuation, str) and continuation_ids[:1] == start
        return start, continuation_ids[1:] if repeats_start else continuation_ids
    return ids(context, True) or start, continuation_ids


def _scored(
    model: Backend, pairs: list[IdPair], batch_tokens: int, progress: Progress, temperature: float
) -> _native.Scoring:
    budget = _native.checked_count("batch_tokens", batch_tokens)
    scoring = _native.Scoring(Model(model).native, pairs, budget, temperature)
    while scoring.step():
        if progress:
            progress(*scoring.progress())
    return scoring


def score_ids(
    model: Backend, pairs: list[IdPair], batch_tokens: int = BATCH_TOKENS, progress: Progress = None
) -> list[tuple[float, bool]]:
    """For each pair, its log-probability and whether greedy decoding would give it."""
    return _scored(model, pairs, batch_tokens, progress, 1.0).scores()


def score(
    model: Backend,
    pairs: Iterable[tuple[Prompt, Part]],
    *,
    batch_tokens: int = BATCH_TOKENS,
    progress: Progress = None,
    per_token: bool = False,
    temperature: float = 1.0,
) -> list[Any]:
    """The summed log-probability of each continuation after its context, in the order given.

    Each part is text or ids, and a context may be chat messages. With `per_token`, a pair gets a
    float64 array in place of the sum. The logits are first divided by `temperature`. Shared tokens
    are fed once, in passes of at most `batch_tokens`. After each pass `progress` gets the tokens
    fed so far and their total.
    """
    check_backend_type("model", model)
    per_token = checked_flag("per_token", per_token)
    ids = [tokenise_pair(model, f"pair {index}", pair) for index, pair in enumerate(pairs)]
    scoring = _scored(model, ids, batch_tokens, progress, temperature)
    return scoring.token_logprobs() if per_token else [total for total, _ in scoring.scores()]


def prompt_logprobs(
    model: Backend,
    text: Prompt,
    top: int = 0,
    *,
    window: int | None = None,
    stride: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    progress: Progress = None,
) -> list[_native.Logprobs | None]:
    """A report on each token of `text`, with the `top` likeliest. The first token's is None.

    `text` is read as a prompt is. A token is scored after at most `window` others, by default the
    model's context. Past that the window moves on by `stride` tokens, by default half of it.
    After each pass `progress` gets the tokens scored so far and their total.
    """
    owner, count = Model(model), _native.checked_count
    native, ids = owner.native, owner.prompt_ids(text)
    scoring = _native.PromptScoring(
        native,
        ids,
        count("top", top),
        None if window is None else count("window", window),
        None if stride is None else count("stride", stride),
        count("batch_tokens", batch_tokens),
    )
    while scoring.step():
        if progress:
            progress(scoring.scored(), len(ids) - 1)
    return [None, *scoring.reports()] if ids else []
