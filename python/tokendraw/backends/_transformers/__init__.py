"""The transformers runtime. It imports torch only when a model is opened."""

from .backend import TransformersBackend, from_transformers, load, load_tokenizer

__all__ = ["TransformersBackend", "from_transformers", "load", "load_tokenizer"]
