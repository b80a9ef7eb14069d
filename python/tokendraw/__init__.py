"""Everything between a language model's logits and its next tokens."""

from . import _pickles, backends, grammar, testing
from ._engine.constraint import Constraint, ConstraintState
from ._engine.generate import Stream, generate, stream
from ._engine.results import Chunk, Generation, Stats
from ._engine.score import score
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
from ._sampling.settings import Settings
from ._speculation.ouroboros import Ouroboros
from ._text.tokenizer import Tokenizer
from ._text.vocabulary import Vocabulary
from .backends._load import load
from .backends._protocol import Backend, Rows

__all__ = [
    "Backend", "CandidatePool", "Chunk", "Constraint", "ConstraintState", "Distribution", "Draft",
    "DraftRequest", "Drafter", "Explanation", "Generation", "LogitsError", "Logprobs", "Ouroboros",
    "Rows", "Sampler", "Settings", "StageReport", "Stats", "Stream", "Tokenizer", "Verified",
    "Vocabulary", "__version__", "backends", "generate", "grammar", "load", "logprobs",
    "rejection_sample", "sample_batch", "score", "simd_level", "stream", "testing", "uniform",
    "verify_batch",
]  # fmt: skip

_pickles.keep_released_names()
