"""The llama.cpp runtime, for GGUF files."""

from .backend import from_gguf
from .gguf import load_tokenizer

__all__ = ["from_gguf", "load_tokenizer"]
