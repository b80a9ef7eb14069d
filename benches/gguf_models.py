"""Converts a Llama-architecture model to GGUF and quantises it, for the llama.cpp benchmarks.

    python benches/gguf_models.py HuggingFaceTB/SmolLM2-360M-Instruct 360M-q8_0.gguf

It writes SmolLM's byte-level tokenizer and plain RoPE. For other models, use llama.cpp's own
convert_hf_to_gguf.py.
"""

import argparse
import ctypes
import os
import sys
import tempfile
from pathlib import Path

import llama_cpp
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from tiny_models import write_llama_gguf

TYPES = ("q8_0", "q4_0", "q4_k_m", "f16")


def convert(name, path, kind):
    config = transformers.AutoConfig.from_pretrained(name)
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        sys.exit(f"{name} is not a Llama with plain RoPE")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        full = write_llama_gguf(model, tokenizer, Path(folder) / "float32.gguf")
        del model
        small = Path(folder) / "quantised.gguf"
        if llama_cpp.llama_model_quantize(*map(os.fsencode, (full, small)), ctypes.byref(params)):
            sys.exit(f"llama.cpp could not quantise {name} to {kind}")
        small.replace(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("output", type=Path, help="the .gguf file to write")
    parser.add_argument("--type", choices=TYPES, default=TYPES[0])
    arguments = parser.parse_args()
    convert(arguments.model, arguments.output, arguments.type)
