"""The model runtimes that we drive. Each runtime is imported only when it is used."""

from ._function import from_function
from ._llamacpp import from_gguf
from ._transformers import from_transformers

__all__ = ["from_function", "from_gguf", "from_transformers"]
