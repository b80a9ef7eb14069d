"""A GGUF file's weights and tokenizer, through llama-cpp-python."""

import ctypes
import errno
import os
import re
import subprocess
import sys
import weakref
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from ..._extras import require
from .log import installed_log

_SAMPLING_KEYS = """temp top_k top_p min_p xtc_probability xtc_threshold penalty_last_n
    penalty_repeat mirostat mirostat_tau mirostat_eta"""
_NUMBER = re.compile(r"-?\d+(\.\d+)?")

# llama.cpp aborts on some damaged files, so another process opens each file first.
_TRIAL = """
import sys, llama_cpp as api
params = api.llama_model_default_params()
params.n_gpu_layers, params.use_extra_bufts, params.vocab_only = 0, False, sys.argv[2] == "True"
model = api.llama_model_load_from_file(sys.argv[1].encode(errors="surrogateescape"), params)
if not model:
    sys.exit(1)
vocab = api.llama_model_get_vocab(model)
api.llama_tokenize(vocab, b"A trial.", 8, (api.llama_token * 16)(), 16, True, True)
options = api.llama_context_default_params()
options.n_ctx = options.n_batch = options.n_ubatch = 32
sys.exit(not params.vocab_only and not api.llama_init_from_model(model, options))
"""


def _check_file(path: str, vocab_only: bool) -> None:
    trial = subprocess.run(
        [sys.executable, "-P", "-c", _TRIAL, path, str(vocab_only)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if trial.returncode != 0:
        lines = trial.stderr.decode(errors="replace").splitlines()
        causes = (
            line
            for line in lines
            if any(word in line.lower() for word in ("error", "failed", "invalid"))
        )
        raise ValueError(
            f"{path} is damaged, or not a GGUF model that llama.cpp knows: "
            f"{next(causes, 'it gave no reason')}"
        )


class GgufFile:
    def __init__(
        self,
        path: str,
        *,
        vocab_only: bool = False,
        gpu_layers: int = 0,
        check: bool = True,
        override: tuple[str, int] | None = None,
    ) -> None:
        """`override` is a key of the file's metadata, and the integer to use in its place."""
        if not os.path.isfile(path):
            raise FileNotFoundError(errno.ENOENT, "no such model file", path)
        self.api = api = require("llama_cpp", "llamacpp")
        if check:
            _check_file(path, vocab_only)
        self.log, _ = installed_log(api)
        api.llama_backend_init()
        params = api.llama_model_default_params()
        params.vocab_only, params.n_gpu_layers = vocab_only, gpu_layers
        if override:
            # An empty key ends the list.
            params.kv_overrides = self._overrides = (api.llama_model_kv_override * 2)()
            first = self._overrides[0]
            first.tag = api.LLAMA_KV_OVERRIDE_TYPE_INT
            first.key, first.value.val_i64 = override[0].encode(), override[1]
        self.log.take_errors()
        self.model = api.llama_model_load_from_file(os.fsencode(path), params)
        if not self.model:
            raise ValueError(f"llama.cpp cannot load {path}: {self.log.take_errors()}")
        # At exit another thread may still be using it.
        weakref.finalize(self, api.llama_model_free, self.model).atexit = False

    def metadata(self, key: str) -> str:
        buffer = ctypes.create_string_buffer(256)
        self.api.llama_model_meta_val_str(self.model, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    def sampling_defaults(self) -> dict[str, float]:
        """What llama-server takes from the file for the requests that leave it out."""
        given = {key: self.metadata(f"general.sampling.{key}") for key in _SAMPLING_KEYS.split()}
        return {key: float(text) for key, text in given.items() if _NUMBER.fullmatch(text)}


class GgufTokenizer:
    """The file's own tokenizer and chat template, called as a transformers tokenizer is."""

    def __init__(self, file: GgufFile | SimpleNamespace) -> None:
        """`file` is anything with llama_cpp as its `api`, and a loaded `model`."""
        self._file, self._api = file, file.api
        self.vocab = self._api.llama_model_get_vocab(file.model)
        bos, eos = self._api.llama_vocab_bos(self.vocab), self._api.llama_vocab_eos(self.vocab)
        self.bos_token_id: int | None = bos if bos >= 0 else None
        self.eos_token_id: int | None = eos if eos >= 0 else None
        template = self._api.llama_model_chat_template(file.model, None)
        self.chat_template: str | None = template.decode() if template else None

    def __len__(self) -> int:
        return int(self._api.llama_vocab_n_tokens(self.vocab))

    def suppressed_tokens(self) -> list[int]:
        """The tokens that the file tells samplers never to draw."""
        count = ctypes.c_int32()
        tokens = self._api.llama_vocab_get_suppress_tokens(self.vocab, ctypes.byref(count))
        return [token for token in tokens[: count.value] if 0 <= token < len(self)]

    def token_bytes(self) -> list[bytes]:
        return self._pieces

    @cached_property
    def _pieces(self) -> list[bytes]:
        pieces, buffer = [], ctypes.create_string_buffer(64)
        for token in range(len(self)):
            while (
                size := self._api.llama_token_to_piece(
                    self.vocab, token, buffer, len(buffer), 0, True
                )
            ) < 0:
                buffer = ctypes.create_string_buffer(-size)
            pieces.append(buffer.raw[:size])
        return pieces

    def special_token_texts(self) -> dict[int, str]:
        """The tokens that `encode` takes a text for, unless it is told to split them."""
        api = self._api
        special = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN
        return {
            token: piece.decode(errors="replace")
            for token, piece in enumerate(self._pieces)
            if piece and api.llama_vocab_get_attr(self.vocab, token) & special
        }

    def encode(
        self, text: str, *, add_special_tokens: bool = True, split_special_tokens: bool = False
    ) -> list[int]:
        data = text.encode()
        room = len(data) + 8
        while True:
            tokens = (self._api.llama_token * room)()
            count = self._api.llama_tokenize(
                self.vocab,
                data,
                len(data),
                tokens,
                room,
                add_special_tokens,
                not split_special_tokens,
            )
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def decode(self, tokens: Sequence[int], /) -> str:
        return b"".join(self._pieces[token] for token in tokens).decode(errors="replace")

    def apply_chat_template(
        self,
        messages: Sequence[Any],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **arguments: Any,
    ) -> Any:
        if self.chat_template is None:
            raise ValueError("this model has no chat template")
        bos, eos = (
            self.decode([] if token is None else [token])
            for token in (self.bos_token_id, self.eos_token_id)
        )
        if "{" in self.chat_template:
            formatter = require("llama_cpp.llama_chat_format", "llamacpp").Jinja2ChatFormatter
            render = formatter(self.chat_template, eos, bos, add_generation_prompt)
            text = render(messages=messages, **arguments).prompt
        elif arguments:
            raise ValueError(f"llama.cpp's built-in templates take no {min(arguments)}")
        else:
            text = self._apply_built_in(self.chat_template, messages, add_generation_prompt)
        if continue_final_message:
            start, last, _ = text.rpartition(messages[-1]["content"].strip() or "\0")
            if not last:
                raise ValueError("the template does not show the last message, so it cannot go on")
            ending = messages[-1]["content"].lstrip()
            text = start + (ending if text.startswith(ending, len(start)) else last)
        # As in llama-server, a file that asks for a start token gets exactly one.
        if self._api.llama_vocab_get_add_bos(self.vocab):
            text = bos + text.removeprefix(bos)
        return self.encode(text, add_special_tokens=False) if tokenize else text

    def _apply_built_in(self, name: str, messages: Sequence[Any], opens_turn: bool) -> str:
        """A file may hold just the name of a template that is written in llama.cpp's C++."""
        for message in messages:
            is_plain = message["role"] in ("system", "user", "assistant")
            if not is_plain or message.get("tool_calls") or "\0" in message["content"]:
                raise ValueError(
                    f"llama.cpp's built-in template {name!r} takes only system, user and assistant "
                    "messages, with no tool calls and no NUL character"
                )
        pairs = ((message["role"].encode(), message["content"].encode()) for message in messages)
        chat = (self._api.llama_chat_message * len(messages))(*pairs)
        arguments = name.encode(), chat, len(chat), opens_turn
        if (size := self._api.llama_chat_apply_template(*arguments, None, 0)) < 0:
            raise ValueError(f"the file's chat template is {name!r}, which llama.cpp does not know")
        buffer = ctypes.create_string_buffer(size)
        self._api.llama_chat_apply_template(*arguments, buffer, size)
        return buffer.raw.decode()


def load_tokenizer(path: str) -> GgufTokenizer:
    return GgufTokenizer(GgufFile(path, vocab_only=True))
