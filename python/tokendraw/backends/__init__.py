"""The model runtimes that we drive. Each runtime is imported only when it is used."""

from ._function import from_function
from ._llamacpp import from_gguf
from ._mlx import from_mlx
from ._onnx import from_onnx
from ._transformers import from_transformers

__all__ = ["from_function", "from_gguf", "from_mlx", "from_onnx", "from_transformers"]
