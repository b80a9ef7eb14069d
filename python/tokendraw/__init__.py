"""Everything between a language model's logits and its next tokens."""

from . import _pickles, backends, grammar, testing
from ._engine.batch import Batch
from ._engine.constraint import Constraint, ConstraintState
from ._engine.engine import Engine
from ._engine.generate import generate, stream
from ._engine.parse import ParsedRequest, chat_tokens, parse_request
from ._engine.results import Chunk, Generation, Stats, ToolCall
from ._engine.score import prompt_logprobs, score
from ._engine.stream import Stream
from ._native import (
    CandidatePool,
    DeadEndError,
    Distribution,
    Draft,
    Drafter,
    DraftRequest,
    Explanation,
    LogitsError,
    Logprobs,
    Output,
    QueueFull,
    Request,
    RequestError,
    Sampler,
    StageReport,
    Step,
    Verified,
    Watermark,
    __version__,
    logprobs,
    rejection_sample,
    sample_batch,
    simd_level,
    uniform,
    verify_batch,
)
from ._sampling.detection import Detection
from ._sampling.device import DeviceLogits
from ._sampling.settings import Settings
from ._speculation.ouroboros import Ouroboros
from ._text.tokenizer import Tokenizer
from ._text.vocabulary import Vocabulary
from .backends._load import load
from .backends._protocol import Backend, BatchBackend, Feed, Rows

__all__ = [
    "Backend",
    "Batch",
    "BatchBackend",
    "CandidatePool",
    "Chunk",
    "Constraint",
    "ConstraintState",
    "DeadEndError",
    "Detection",
    "DeviceLogits",
    "Distribution",
    "Draft",
    "DraftRequest",
    "Drafter",
    "Engine",
    "Explanation",
    "Feed",
    "Generation",
    "LogitsError",
    "Logprobs",
    "Ouroboros",
    "Output",
    "ParsedRequest",
    "QueueFull",
    "Request",
    "RequestError",
    "Rows",
    "Sampler",
    "Settings",
    "StageReport",
    "Stats",
    "Step",
    "Stream",
    "Tokenizer",
    "ToolCall",
    "Verified",
    "Vocabulary",
    "Watermark",
    "__version__",
    "backends",
    "chat_tokens",
    "generate",
    "grammar",
    "load",
    "logprobs",
    "parse_request",
    "prompt_logprobs",
    "rejection_sample",
    "sample_batch",
    "score",
    "simd_level",
    "stream",
    "testing",
    "uniform",
    "verify_batch",
]  # fmt: skip

_pickles.keep_released_names()
