"""Everything between a language model's logits and its next tokens."""

from . import backends, grammar, testing
from ._constraint import Constraint, ConstraintState
from ._generate import Stream, generate, stream
from ._load import load
from ._native import (
    CandidatePool,
    Distribution,
    Draft,
    Drafter,
    DraftRequest,
    Explanation,
    LogitsError,
    Logprobs,
    Sampler,
    StageReport,
    Verified,
    __version__,
    logprobs,
    rejection_sample,
    sample_batch,
    simd_level,
    uniform,
    verify_batch,
)
from ._ouroboros import Ouroboros
from ._results import Chunk, Generation, Stats
from ._score import score
from ._settings import Settings
from ._tokenizer import Tokenizer
from ._vocabulary import Vocabulary
from .backends._protocol import Backend, Rows

__all__ = [
    "Backend", "CandidatePool", "Chunk", "Constraint", "ConstraintState", "Distribution", "Draft",
    "DraftRequest", "Drafter", "Explanation", "Generation", "LogitsError", "Logprobs", "Ouroboros",
    "Rows", "Sampler", "Settings", "StageReport", "Stats", "Stream", "Tokenizer", "Verified",
    "Vocabulary", "__version__", "backends", "generate", "grammar", "load", "logprobs",
    "rejection_sample", "sample_batch", "score", "simd_level", "stream", "testing", "uniform",
    "verify_batch",
]  # fmt: skip
