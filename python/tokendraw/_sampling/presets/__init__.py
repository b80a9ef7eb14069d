"""Other systems' sampling parameters, translated into the fields of `Settings`."""

from .llamacpp import from_llamacpp
from .openai import from_openai, from_vllm
from .params import summed_bias
from .transformers import from_transformers

__all__ = ["from_llamacpp", "from_openai", "from_transformers", "from_vllm", "summed_bias"]
