"""Types for the Rust binding. `help()` on any of these gives its full description."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, SupportsIndex, TypeAlias, final, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from ._engine.results import Stats, ToolCall
from ._sampling.detection import Detection
from ._sampling.settings import Settings

__all__ = [
    "MAX_CALLBACKS",
    "MAX_GRAMMAR_CHOICES",
    "MAX_HISTORY",
    "MAX_MESSAGES",
    "MAX_PROMPT_WITHOUT_CONTEXT",
    "MAX_SCHEMA_DEPTH",
    "MAX_VOCABULARY",
    "SPECULATION_MODES",
    "Batch",
    "CandidatePool",
    "DeadEndError",
    "Detokenizer",
    "Distribution",
    "Draft",
    "DraftRequest",
    "Drafter",
    "Engine",
    "Explanation",
    "Grammar",
    "GrammarState",
    "GrammarTables",
    "LogitsError",
    "Logprobs",
    "Model",
    "ModelLock",
    "NewRequest",
    "Output",
    "Parsed",
    "Plan",
    "PromptScoring",
    "QueueFull",
    "Request",
    "RequestBuilder",
    "RequestError",
    "RequestHandle",
    "Sampler",
    "Scoring",
    "StageReport",
    "Step",
    "Timings",
    "ToolFormat",
    "Tools",
    "Verified",
    "Vocabulary",
    "Watermark",
    "__version__",
    "check_costs",
    "check_prompt_length",
    "checked_count",
    "checked_ids",
    "logprobs",
    "output_seed",
    "parse_request",
    "parse_settings",
    "read_settings",
    "rejection_sample",
    "request_keys",
    "restore_request",
    "sample_batch",
    "setting_fields",
    "simd_level",
    "simd_levels",
    "turns_on_sampling",
    "uniform",
    "verify_batch",
]

# A NumPy array, a CPU torch tensor, a buffer, a DLPack exporter, or a sequence of rows of those.
_Array: TypeAlias = Any
_Ids: TypeAlias = Iterable[SupportsIndex]
_FinishReason: TypeAlias = Literal["stop", "tool_calls", "length", "repetition", "error"]
_Path: TypeAlias = str | os.PathLike[str]
_Mode: TypeAlias = Literal["raw", "adjusted", "final"]
_OnError: TypeAlias = Literal["raise", "skip"]
_Counts: TypeAlias = int | Sequence[int | None]

__version__: str
SPECULATION_MODES: list[str]
MAX_CALLBACKS: int
MAX_HISTORY: int
MAX_GRAMMAR_CHOICES: int
MAX_MESSAGES: int
MAX_PROMPT_WITHOUT_CONTEXT: int
MAX_SCHEMA_DEPTH: int
MAX_VOCABULARY: int

class LogitsError(ValueError):
    """NaN or +inf in a row, or no token left to draw. In a batch, `rows` names the bad rows."""

    rows: Sequence[int]

class DeadEndError(LogitsError):
    """A request's own grammar, bans or settings left it no way on. The model is not at fault."""

class QueueFull(RuntimeError):
    """An engine already has `max_waiting` streams waiting. Nothing was added."""

@final
class Watermark:
    """A secret key that marks sampled text, and finds that mark again."""

    def __new__(cls, key: str | bytes, context: int = 4) -> Self: ...
    @staticmethod
    def from_file(path: str | os.PathLike[str], context: int = 4) -> Watermark: ...
    @staticmethod
    def from_env(context: int = 4) -> Watermark | None: ...
    def detect(self, tokens: _Ids) -> Detection: ...
    @property
    def context(self) -> int: ...
    def __copy__(self) -> Self: ...
    def __deepcopy__(self, memo: object) -> Self: ...

@final
class Sampler:
    """Draws the tokens of one sequence. A call that raises leaves it as it was."""

    def __new__(
        cls,
        settings: Settings,
        seed: int | None = None,
        prompt: _Ids = (),
        vocabulary: Vocabulary | None = None,
        *,
        watermark: Watermark | None = None,
    ) -> Self: ...
    def __copy__(self) -> Self: ...
    def __deepcopy__(self, memo: object) -> Self: ...
    @property
    def watermarked(self) -> bool: ...
    def sample(self, logits: _Array, mask: _Array = None, ids: _Ids | None = None) -> int:
        """Draws the next token from one row of logits, and commits it."""

    def sample_with_logprobs(
        self,
        logits: _Array,
        top: int = 5,
        mode: _Mode = "raw",
        mask: _Array = None,
        ids: _Ids | None = None,
        logsumexp: float | None = None,
        *,
        survivors: bool = False,
    ) -> Logprobs:
        """The same token, reported with the `top` likeliest."""

    def distribution(
        self, logits: _Array, mask: _Array = None, ids: _Ids | None = None
    ) -> Distribution:
        """Exactly what the next draw comes from."""

    def process(self, logits: _Array, mask: _Array = None) -> NDArray[np.float32]:
        """A new row after the whole chain, with removed tokens at -inf."""

    def explain(self, logits: _Array, mask: _Array = None, ids: _Ids | None = None) -> Explanation:
        """How many tokens and how much mass survive each stage."""

    def verify(
        self,
        logits: _Array,
        draft: Draft | _Ids,
        draft_distributions: Sequence[Distribution] | None = None,
        rule: str | None = None,
        max_tokens: int | None = None,
        masks: _Array | Callable[[list[int]], _Array] = None,
        ids: _Array = None,
        *,
        logprobs: int | None = None,
        mode: _Mode = "raw",
        logsumexp: Iterable[float] | None = None,
        survivors: bool = False,
    ) -> Verified:
        """Commits the accepted tokens of a draft and one more."""

    def accept(self, tokens: _Ids | int) -> None:
        """Commits tokens that came from elsewhere."""

    def rewind(self, n: int) -> None:
        """Takes back the last `n` tokens and all the state that they moved."""

    def fork(self, stream: int | None = None) -> Sampler:
        """A copy. With a `stream`, its seed is derived from this one's and that number."""

    def adjusted_ids(self) -> NDArray[np.int64]:
        """The ids that bias, bans, penalties and DRY will change in the next row."""

    def _dry_losses(
        self, draft: NDArray[np.integer]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]: ...
    @property
    def history(self) -> list[int]: ...
    @property
    def looping(self) -> bool: ...
    @property
    def position(self) -> int: ...
    @property
    def seed(self) -> int: ...
    @property
    def settings(self) -> Settings: ...

@overload
def sample_batch(
    samplers: Iterable[Sampler],
    logits: _Array,
    masks: _Array = None,
    ids: _Array = None,
    threads: int = 1,
    on_error: _OnError = "raise",
    *,
    logprobs: None = None,
    mode: _Mode = "raw",
    logsumexp: Iterable[float | None] | None = None,
    survivors: Literal[False] = False,
) -> NDArray[np.int64]:
    """Draws and commits one token for each sampler, with the GIL released."""

@overload
def sample_batch(
    samplers: Iterable[Sampler],
    logits: _Array,
    masks: _Array = None,
    ids: _Array = None,
    threads: int = 1,
    on_error: _OnError = "raise",
    *,
    logprobs: _Counts,
    mode: _Mode = "raw",
    logsumexp: Iterable[float | None] | None = None,
    survivors: bool = False,
) -> tuple[NDArray[np.int64], list[Logprobs | None]]: ...
@overload
def sample_batch(
    samplers: Iterable[Sampler],
    logits: _Array,
    masks: _Array = None,
    ids: _Array = None,
    threads: int = 1,
    on_error: _OnError = "raise",
    *,
    logprobs: None = None,
    mode: _Mode = "raw",
    logsumexp: Iterable[float | None] | None = None,
    survivors: Literal[True],
) -> tuple[NDArray[np.int64], list[Logprobs | None]]: ...
def verify_batch(
    samplers: Iterable[Sampler],
    logits: _Array,
    drafts: Iterable[Draft | _Ids],
    draft_distributions: Sequence[Sequence[Distribution] | None] | None = None,
    rule: str | None = None,
    max_tokens: _Counts | None = None,
    masks: _Array = None,
    ids: _Array = None,
    threads: int = 1,
    on_error: _OnError = "raise",
    *,
    logprobs: _Counts | None = None,
    mode: _Mode = "raw",
    logsumexp: Iterable[float | None] | None = None,
    survivors: bool = False,
) -> list[Verified | None]:
    """`Sampler.verify` for each sampler, with the rows of all drafts end to end."""

def logprobs(logits: _Array, tokens: _Ids, *, temperature: float = 1.0) -> NDArray[np.float64]:
    """The log-softmax of each row over `temperature`, at that row's token."""

def rejection_sample(
    target: Distribution, draft: Distribution, token: int, u_accept: float, u_resample: float
) -> tuple[bool, int]:
    """One step of speculative sampling: whether `token` is accepted, and the token to commit."""

def uniform(seed: int, position: int, stream: int = 0) -> float:
    """A keyed random number in (0, 1)."""

def simd_level() -> Literal["avx512", "avx2", "neon", "scalar"]:
    """The instruction set in use. TOKENDRAW_SIMD forces one."""

@final
class Distribution:
    """Tokens and their probabilities, the likeliest first and ties to the lower id."""

    def __new__(cls, tokens: _Ids, probs: _Array) -> Self: ...
    def __len__(self) -> int: ...
    def draw(self, u: float) -> int: ...
    def prob(self, token: int) -> float: ...
    @property
    def tokens(self) -> NDArray[np.int64]: ...
    @property
    def probs(self) -> NDArray[np.float64]: ...

@final
class Logprobs:
    @property
    def token(self) -> int: ...
    @property
    def logprob(self) -> float: ...
    @property
    def top_tokens(self) -> list[int]: ...
    @property
    def top_logprobs(self) -> list[float]: ...
    @property
    def survivors(self) -> list[int] | None: ...

@final
class StageReport:
    @property
    def name(self) -> str: ...
    @property
    def tokens(self) -> int: ...
    @property
    def mass(self) -> float: ...

@final
class Explanation:
    def removed_by(self, token: int) -> str | None: ...
    @property
    def stages(self) -> list[StageReport]: ...

@final
class Draft:
    """Guessed tokens. Parent -1 is the committed text, and with no `parents` it is a chain."""

    def __new__(
        cls,
        tokens: _Ids,
        parents: Iterable[int] | None = None,
        probs: Iterable[float] | None = None,
    ) -> Self: ...
    def __len__(self) -> int: ...
    def first(self, n: int) -> Draft: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def parents(self) -> list[int]: ...
    @property
    def probs(self) -> list[float] | None: ...
    @property
    def _sources(self) -> list[str]: ...

@final
class Verified:
    @property
    def tokens(self) -> list[int]: ...
    @property
    def path(self) -> list[int]: ...
    @property
    def logprobs(self) -> list[Logprobs]: ...

@final
class CandidatePool:
    """For each token, a sliding window of the phrases that may follow it."""

    def __new__(cls, vocab_size: int, window: int = 20, phrase_length: int = 6) -> Self: ...
    def insert(self, key: int, phrase: _Ids) -> None: ...
    def candidates(self, key: int) -> list[list[int]]: ...
    def observe(self, tokens: _Ids) -> None: ...
    def harvest(self, draft_tokens: _Ids, target_tokens: _Ids) -> None: ...
    def propose(self, history: _Ids, max_nodes: int, tree: bool = False) -> Draft: ...
    def save(self, path: _Path) -> None: ...
    @staticmethod
    def load(path: _Path) -> CandidatePool: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def window(self) -> int: ...
    @property
    def phrase_length(self) -> int: ...
    @property
    def capacity(self) -> int: ...
    @property
    def windows_used(self) -> int: ...
    @property
    def windows_full(self) -> int: ...
    @property
    def phrase_count(self) -> int: ...

@final
class Drafter:
    """Drafts with no model. Threads can share one; keep one for each tenant."""

    def __new__(cls, vocab_size: int, max_bytes: int = 268435456) -> Self: ...
    def start(
        self,
        prompt: _Ids,
        *,
        pool: CandidatePool | None = None,
        cache_salt: str | bytes | None = None,
    ) -> DraftRequest: ...
    def save(self, path: _Path) -> None: ...
    @staticmethod
    def load(path: _Path) -> Drafter: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def max_bytes(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def token_count(self) -> int: ...

@final
class DraftRequest:
    """One request's use of a `Drafter`: propose, observe, accept, and at last finish."""

    def propose(self, max_nodes: int, tree: bool = False) -> Draft: ...
    def observe(self, draft: Draft | _Ids, logits: _Array) -> None: ...
    def accept(self, tokens: _Ids | int) -> None: ...
    def finish(self, remember: bool = True) -> None: ...

@disjoint_base
class Vocabulary:
    def __new__(
        cls, token_bytes: Iterable[bytes | str], encode: Callable[[str], _Ids] | None = None
    ) -> Self: ...
    def __len__(self) -> int: ...
    def token_bytes(self, token: int) -> bytes: ...
    def _first_difference(self, other: Vocabulary) -> int | None: ...

@final
class Request:
    """Names one request of a `Batch`."""

    def sampler(self) -> Sampler: ...
    @property
    def watermarked(self) -> bool: ...
    @property
    def seed(self) -> int: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def stats(self) -> Stats: ...

@final
class Step:
    """What one forward pass must do. Each list has an entry for each of `requests`."""

    @property
    def requests(self) -> list[Request]: ...
    @property
    def keep(self) -> list[int]: ...
    @property
    def feed(self) -> list[list[int]]: ...
    @property
    def drafts(self) -> list[Draft]: ...
    @property
    def rows(self) -> int: ...

@final
class Output:
    """What one step gave one request."""

    @property
    def request(self) -> Request: ...
    @property
    def path(self) -> list[int]: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def text(self) -> str: ...
    @property
    def reasoning(self) -> str: ...
    @property
    def reasoning_tokens(self) -> int: ...
    @property
    def content(self) -> str: ...
    @property
    def tool_calls(self) -> list[ToolCall]: ...
    @property
    def logprobs(self) -> list[Logprobs]: ...
    @property
    def finish_reason(self) -> _FinishReason | None: ...
    @property
    def stop_string(self) -> str | None: ...
    @property
    def error(self) -> BaseException | None: ...

# The rest is private to the package.

def checked_ids(name: str, value: object) -> list[int]: ...
def checked_count(name: str, value: object) -> int: ...
def output_seed(seed: int, index: int) -> int: ...
def simd_levels() -> list[str]: ...

@final
class Plan: ...

_Fields = dict[str, Any]

def read_settings(fields: _Fields, stored: _Fields) -> tuple[Plan, _Fields]: ...
def setting_fields() -> list[tuple[str, str, str, str, Any]]: ...
def parse_settings(params: object, dialect: str, tables: object, tokenizer: object) -> _Fields: ...
def parse_request(
    given: object, dialect: str, tables: object, tokenizer: object, defaults: object
) -> Parsed: ...
def request_keys() -> list[tuple[str, str, list[str]]]: ...
def turns_on_sampling(name: str, value: object) -> bool: ...
def check_costs(costs: object) -> None: ...
def restore_request(
    state: bytes,
    model: object,
    tables: object,
    context_length: int | None,
    constraints: list[Any],
    processors: list[Any],
    watermark: Watermark | None,
) -> NewRequest: ...
def check_prompt_length(length: int, longest: int | None) -> None: ...

class RequestError(ValueError):
    param: str | None

@final
class Parsed:
    arguments: _Fields
    plan: Plan
    fields: _Fields
    prompts: list[Any]
    grammars: list[Grammar]
    n: int
    stream: bool
    include_usage: bool
    unread: list[str]
    sources: list[tuple[str, str]]

@final
class Detokenizer:
    @staticmethod
    def by_table(vocabulary: Vocabulary, byte_tokens: list[int] | None) -> Detokenizer: ...
    @staticmethod
    def by_decode(tokenizer: object, revisable: int) -> Detokenizer: ...
    def text(self, prompt: list[int], tokens: list[int]) -> str: ...

@final
class GrammarTables:
    def __new__(cls, spellings: Vocabulary, special_tokens: list[int]) -> Self: ...

@final
class Grammar:
    def __new__(cls, kind: str, source: str | list[str], after: str | None) -> Self: ...
    @property
    def key(self) -> str | None: ...
    def __getnewargs__(self) -> tuple[str, Any, str | None]: ...
    def start(self, model: object, tables: object, eos_tokens: _Ids) -> GrammarState: ...

@final
class GrammarState:
    def mask(self, ahead: _Ids) -> _Array: ...
    def forced(self) -> list[int]: ...
    def accept(self, tokens: _Ids) -> None: ...

@final
class Tools:
    def __new__(cls, definitions: object, choice: object, is_parallel: bool) -> Self: ...
    @property
    def definitions(self) -> list[Any] | None: ...

@final
class ToolFormat:
    NAMES: ClassVar[list[str]]
    def __new__(cls, format: object) -> Self: ...
    @staticmethod
    def probe() -> dict[str, Any]: ...
    @staticmethod
    def detect(prompt: str, with_call: str) -> ToolFormat | None: ...
    @property
    def name(self) -> str: ...
    def write(self, tool_calls: object) -> str: ...

@final
class Timings: ...

@final
class RequestBuilder:
    def __new__(
        cls,
        stop: str | Sequence[str] | None = None,
        banned_strings: str | Sequence[str] | None = None,
        ignores_case: bool = False,
        heal_prompt: bool = False,
        logprobs: int | None = None,
        logprob_mode: str = "raw",
        survivors: bool = False,
        rule: str = "match",
        width: int | None = None,
        cache_salt: str | bytes | None = None,
        tools: Tools | None = None,
        tool_format: ToolFormat | None = None,
        watermark: Watermark | None = None,
    ) -> Self: ...
    def build(
        self,
        model: object,
        tables: object,
        context_length: int | None,
        has_text: bool,
        prompt: list[int],
        settings: Settings | None,
        seed: int | None,
        max_tokens: int,
        constraints: list[Any],
        processors: list[Any],
        cache_salt: str | bytes | None,
        prediction: str | _Ids | None,
        reasoning: bool,
        generation_prompt: str | None,
    ) -> NewRequest: ...

@final
class NewRequest:
    def take_sampler(self, settings: Settings) -> Sampler: ...
    @property
    def seed(self) -> int: ...
    @property
    def prompt_tokens(self) -> int: ...
    @property
    def has_room(self) -> bool: ...
    @property
    def watermarked(self) -> bool: ...

@final
class Batch:
    def __new__(cls, vocab_size: int, drafter: Drafter | None) -> Self: ...
    def __len__(self) -> int: ...
    def add(self, request: NewRequest) -> Request: ...
    def cancel(self, request: Request) -> None: ...
    def propose(
        self,
        max_nodes: int,
        tree: bool,
        requests: Iterable[Request] | None,
        costs: Sequence[float] | None,
        drafts: Mapping[Request, Draft | _Ids] | None,
    ) -> Step: ...
    def export(self, request: Request) -> bytes: ...
    def sampler(self, id: int) -> Sampler | None: ...
    def verify(
        self, step: Step, logits: _Array, threads: int, seconds: float | None
    ) -> list[Output]: ...
    def hold_outputs(self, step: object) -> None: ...

@final
class ModelLock:
    def quiesce(self) -> None: ...
    def acquire(self) -> None: ...
    def release(self) -> None: ...

@final
class Model:
    def __new__(
        cls, backend: object, lock: ModelLock, timings: Timings, feed_type: type
    ) -> Self: ...
    @property
    def context_length(self) -> int: ...

@final
class RequestHandle:
    @property
    def id(self) -> int: ...
    @property
    def has_output(self) -> bool: ...
    @property
    def is_finished(self) -> bool: ...
    def take(self) -> dict[str, Any] | None: ...
    def take_error(self) -> BaseException | None: ...
    def abort(self) -> None: ...
    def update(self, stats: object) -> None: ...

@final
class Engine:
    def __new__(
        cls,
        model: Model,
        draft_model: Model | None,
        speculate: object,
        costs: object,
        single_call: tuple[bool, str] | None,
        max_sequences: int,
        max_waiting: int,
        reuses_prefix: bool,
    ) -> Self: ...
    @property
    def reason(self) -> str | None: ...
    def submit(
        self, requests: list[NewRequest], is_stream: bool, has_own_clock: bool
    ) -> list[RequestHandle]: ...
    def step(
        self, handle: RequestHandle, until_finished: bool, clock: Callable[[], float]
    ) -> None: ...
    def watch(self, handle: RequestHandle) -> None: ...
    def step_watched(self, clock: Callable[[], float]) -> list[int]: ...
    def prune(self) -> None: ...
    def clear_cache(self) -> None: ...
    def save(self, path: _Path) -> None: ...
    def load(self, path: _Path) -> None: ...

@final
class Scoring:
    def __new__(
        cls, model: Model, pairs: list[tuple[list[int], list[int]]], budget: int, temperature: float
    ) -> Self: ...
    def step(self) -> bool: ...
    def progress(self) -> tuple[int, int]: ...
    def scores(self) -> list[tuple[float, bool]]: ...
    def token_logprobs(self) -> list[NDArray[np.float64]]: ...

@final
class PromptScoring:
    def __new__(
        cls,
        model: Model,
        text: list[int],
        top: int,
        window: int | None,
        stride: int | None,
        budget: int,
    ) -> Self: ...
    def step(self) -> bool: ...
    def scored(self) -> int: ...
    def reports(self) -> list[Logprobs]: ...
