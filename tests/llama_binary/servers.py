"""Running the binaries of `scripts/build-llama-server` on loopback, and a fast model for them."""

import contextlib
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import httpx2 as httpx
import numpy as np
from helpers import LLAMA_CPP_SOURCE

BINARIES = {
    "ours": LLAMA_CPP_SOURCE.with_name("llama-server"),
    "stock": LLAMA_CPP_SOURCE.with_name("llama-server-stock"),
}
WIDTH = 32
TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"


def write_fast_model(path, vocabulary="qwen2", is_quantised=True, tags=()):
    """One random layer of width 32, with a real vocabulary. A pass on a CPU is about as short as a
    real model's on a GPU. Its logits have a deviation of 5, but tokens beyond ASCII stay near 0,
    so that its text is valid UTF-8. `tags` replace the last tokens, which must be padding."""
    source = gguf.GGUFReader(LLAMA_CPP_SOURCE / "models" / f"ggml-vocab-{vocabulary}.gguf")
    writer, dice = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    fields = {name: field for name, field in source.fields.items() if name.startswith("tokenizer.")}
    values = {name: field.contents() for name, field in fields.items()}
    tokens, kinds = values["tokenizer.ggml.tokens"], values["tokenizer.ggml.token_type"]
    for place, tag in enumerate(tags, len(tokens) - len(tags)):
        tokens[place], kinds[place] = tag, int(gguf.TokenType.USER_DEFINED)
    for name, field in fields.items():
        writer.add_key_value(name, values[name], *field.types)
    sizes = {"context_length": 32768, "block_count": 1, "attention.head_count": 1}
    for key, size in (sizes | {"embedding_length": WIDTH, "feed_forward_length": WIDTH}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    spaces = str.maketrans("\u0120\u2581", "  ")
    is_likely = np.array([t.translate(spaces).isascii() and t[:3] != "<0x" for t in tokens])

    def weights(rows, deviation):
        return dice.normal(0, deviation, (rows, WIDTH)).astype(np.float32)

    writer.add_tensor("token_embd.weight", weights(len(tokens), 1))
    head = weights(len(tokens), 5 / np.sqrt(WIDTH)) * np.where(is_likely, 1, 0.01)[:, None]
    head = head.astype(np.float32)
    kind = gguf.GGMLQuantizationType["Q8_0" if is_quantised else "F32"]
    writer.add_tensor("output.weight", gguf.quantize(head, kind), raw_dtype=kind)
    for part in ("q", "k", "v", "output"):
        writer.add_tensor(f"blk.0.attn_{part}.weight", weights(WIDTH, 0.2))
    for part in ("gate", "up", "down"):
        writer.add_tensor(f"blk.0.ffn_{part}.weight", weights(WIDTH, 0.2))
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Server:
    def __init__(self, process, client, log):
        self.process, self.client, self._log = process, client, Path(log)

    def post(self, route, **body):
        return self.client.post(route, json=body)

    def complete(self, **body):
        reply = self.post("/completion", **{"return_tokens": True, "cache_prompt": False} | body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def fallbacks(self):
        """The log's lines about requests that went to the stock sampler."""
        time.sleep(0.05)  # Another thread writes the log.
        return [line for line in self.log().splitlines() if "tokendraw:" in line]

    def log(self):
        return self._log.read_text(errors="replace")

    def is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.client.get("/health").status_code == 200


@contextlib.contextmanager
def serving(which, model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        BINARIES[which],
        "--model",
        model,
        "--port",
        port,
        "--offline",
        "--threads",
        1,
        *flags,
    ]
    with (
        tempfile.NamedTemporaryFile() as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False) as client,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(process, client, log.name)
            while not server.is_ready():
                if process.poll() is not None:
                    raise RuntimeError(f"the server did not start:\n{server.log()[-2000:]}")
                time.sleep(0.03)
            yield server
        finally:
            process.kill()
