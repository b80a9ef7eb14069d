"""Opening a model by its name or path."""

import errno
import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from .._text.tokenizer import Tokenizer
from . import _llamacpp, _onnx, _transformers, from_gguf, from_onnx
from ._protocol import Backend


def _is_gguf(name: str) -> bool:
    if not os.path.exists(name) and (os.path.isabs(name) or name.startswith((".", "~"))):
        raise FileNotFoundError(errno.ENOENT, "no such model file or folder", name)
    if name.lower().endswith(".onnx") and os.path.isfile(name):
        raise ValueError(f"{name} is a graph alone: name its folder, with the genai_config.json")
    return name.lower().endswith(".gguf") or os.path.isfile(name)


def load(model: str | os.PathLike[str], dtype: Any = None, **options: Any) -> Backend:
    """Opens a hub name or a folder with transformers, a .gguf file with llama.cpp, or a folder
    that has a genai_config.json with ONNX Runtime.

    `dtype`, float32 by default, and the options `device`, `device_logits` and `pack_weights` are
    for transformers alone. The last, on by default, lays float32 weights out for quick passes on an
    x86 CPU. The others take the options of `backends.from_gguf` and `backends.from_onnx`.
    """
    name = os.path.expanduser(model)
    opener: Callable[..., Backend]
    if _onnx.is_onnx_folder(name):
        runtime, opener = "ONNX Runtime", partial(from_onnx, name)
    elif _is_gguf(name):
        runtime, opener = "llama.cpp", partial(from_gguf, name)
    else:
        _onnx.refuse_bare_graphs(name)
        runtime, opener = "transformers", partial(_transformers.load, name)
    options |= {} if dtype is None else {"dtype": dtype}
    known = inspect.signature(opener).parameters
    if unknown := options.keys() - known.keys():
        raise TypeError(
            f"{name} runs on {runtime}, which has no option {min(unknown)!r}: "
            f"its options are {', '.join(known)}"
        )
    return opener(**options)


def load_tokenizer(name: str) -> Tokenizer:
    tokenizer: Tokenizer = (
        _llamacpp.load_tokenizer(name) if _is_gguf(name) else _transformers.load_tokenizer(name)
    )
    return tokenizer
