"""Checks and times a step through `DeviceLogits`, beside samplers that run on the device.

It needs only torch and tokendraw, and also times FlashInfer if that is installed.
"""

import argparse
import importlib.util
import statistics
import sys
import time

import numpy as np
import tokendraw as td
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEFAULT = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8}
PENALTIES = {"repeat_penalty": 1.1, "presence_penalty": 0.5, "dry_multiplier": 0.8}
# The settings, and what else the call is given.
CASES = {
    "greedy": ({"temperature": 0.0}, None),
    "default": (DEFAULT, None),
    "min_p 0.05": ({"min_p": 0.05}, None),
    "T 1": ({}, None),
    "T 0.7, top_p 0.9": ({"temperature": 0.7, "top_p": 0.9}, None),
    "top_p 0.95": ({"top_p": 0.95}, None),
    "default, a mask of 90%": (DEFAULT, 0.9),
    "default, a mask of 0.1%": (DEFAULT, 0.001),
    "T 1, a mask of 90%": ({}, 0.9),
    "default, top-5 logprobs": (DEFAULT, "logprobs"),
    "default, penalties and DRY": (DEFAULT | PENALTIES, None),
    "top_p 0.95, penalties and DRY": ({"top_p": 0.95} | PENALTIES, None),
}
HISTORY = 2000


class Traffic(TorchDispatchMode):
    """Counts torch's operations, and the bytes that they read and write."""

    bytes = operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name = function.__name__.split(".")[0]
        if function.is_view:
            return result
        # A look-up reads only what it returns.
        is_look_up = name in ("gather", "index", "index_select", "take")
        read = (result, args[1:]) if is_look_up else (args, kwargs)
        tensors = [each for each in tree_leaves((read, result)) if isinstance(each, torch.Tensor)]
        self.bytes += sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)
        self.operations += 1
        return result


def zipf_rows(count, width):
    rng = np.random.default_rng(0)
    ranked = -rng.uniform(1.3, 3, (count, 1)) * np.log(np.arange(1, width + 1))
    return rng.permuted(ranked + 20, axis=1)


def torch_sampler(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The usual way in plain torch."""
    if temperature == 0:
        return logits.argmax(1)
    ids = None
    if top_k or top_p < 1:
        logits, ids = logits.topk(top_k) if top_k else logits.sort(descending=True)
    probs = (logits.float() / temperature).softmax(1)
    if top_p < 1:
        probs = probs.masked_fill(probs.cumsum(1) - probs >= top_p, 0)
    if min_p:
        probs = probs.masked_fill(probs < min_p * probs.amax(1, keepdim=True), 0)
    drawn = torch.multinomial(probs, 1)
    return (drawn if ids is None else ids.gather(1, drawn))[:, 0]


def flashinfer_sampler(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """It has no kernel for all three cuts, so the default chain goes without its min_p."""
    from flashinfer import sampling

    if temperature == 0:
        return logits.argmax(1)
    probs = sampling.softmax(logits.float(), temperature)
    if top_k:
        return sampling.top_k_top_p_sampling_from_probs(probs, top_k, top_p)
    if top_p < 1:
        return sampling.top_p_sampling_from_probs(probs, top_p)
    if min_p:
        return sampling.min_p_sampling_from_probs(probs, min_p)
    return sampling.sampling_from_probs(probs)


class Case:
    """One chain on one tensor. Every way to take a step ends with the tokens on the host."""

    def __init__(self, rows, device, fields, extra):
        rng, (count, width) = np.random.default_rng(1), rows.shape
        self.rows, self.fields, self.options = rows, fields, {}
        # Four tensors in turn are more than a GPU's cache holds.
        self.tensors = [rows.to(device, copy=True) for _ in range(4)]
        self.pinned = torch.empty_like(rows, pin_memory=device.type == "cuda")
        self.prompts = [()] * count
        if "repeat_penalty" in fields:
            ranks = np.minimum(rng.zipf(1.3, HISTORY), width) - 1
            self.prompts = rows.float().argsort(1, descending=True)[:, ranks].tolist()
        if extra == "logprobs":
            self.options = {"logprobs": 5}
        elif extra:
            allowed = rng.random((count, -(-width // 32) * 32)) < extra
            self.options = {"masks": np.packbits(allowed, 1, "little").view(np.int32)}

    def samplers(self):
        settings = td.Settings(**self.fields, dry_breakers=[])
        return [td.Sampler(settings, seed, prompt) for seed, prompt in enumerate(self.prompts)]

    def sample(self, samplers, logits):
        drawn = td.sample_batch(samplers, logits, **self.options)
        return list(drawn[0] if "logprobs" in self.options else drawn)

    def check(self, steps):
        """Whether the tokens are those of the whole rows, and what a step moves."""
        here, there, logits = self.samplers(), self.samplers(), td.DeviceLogits(self.tensors[0])
        expected = [self.sample(here, self.rows) for _ in range(steps)]
        with Traffic() as traffic:
            tokens = [self.sample(there, logits) for _ in range(steps)]
        size = self.rows.nbytes * steps
        moved = f"{traffic.bytes / size:6.2f} {traffic.operations / steps:5.0f}"
        copied = f"{logits.bytes_copied / size:7.2%} {logits.transfers / steps:9.2f}"
        return tokens == expected, f"{moved} {copied}"

    def ways(self, has_flashinfer):
        ours, whole = self.samplers(), self.samplers()
        ways = {
            "tokendraw": lambda tensor: self.sample(ours, td.DeviceLogits(tensor)),
            "whole rows": lambda tensor: self.sample(whole, self.pinned.copy_(tensor)),
        }
        if not self.options and "repeat_penalty" not in self.fields:
            ways["torch"] = lambda tensor: torch_sampler(tensor, **self.fields).tolist()
            if has_flashinfer:
                ways["FlashInfer"] = lambda t: flashinfer_sampler(t, **self.fields).tolist()
        return ways

    def time(self, steps, has_flashinfer):
        """The median microseconds of each way. They take turns."""
        ways = self.ways(has_flashinfer)
        times = {name: [] for name in ways}
        for step in range(steps):
            for turn, (name, way) in enumerate(ways.items()):
                start = time.perf_counter()
                way(self.tensors[(step * len(ways) + turn) % 4])
                times[name].append(time.perf_counter() - start)
        return {name: 1e6 * statistics.median(each) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--logits", help="a .npy file of rows; without it they follow Zipf's law")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--steps", type=int, default=100, help="timed steps of each case")
    args = parser.parse_args()
    is_cuda = args.device.type == "cuda"
    if is_cuda and not torch.cuda.is_available():
        parser.error("torch finds no GPU: pass --device cpu")
    rows = np.load(args.logits) if args.logits else zipf_rows(args.rows, 151_936)
    rows = torch.from_numpy(rows[np.arange(args.rows) % len(rows)]).to(getattr(torch, args.dtype))
    has_flashinfer = is_cuda and importlib.util.find_spec("flashinfer") is not None
    name = torch.cuda.get_device_name(args.device) if is_cuda else args.device
    print(f"{list(rows.shape)} {args.dtype} on {name}, torch {torch.__version__}")
    print(f"{'':30}  moved   ops  copied transfers  microseconds for a step")
    wrong = []
    for name, (fields, extra) in CASES.items():
        case = Case(rows, args.device, fields, extra)
        is_right, moved = case.check(min(args.steps, 10))
        times = case.time(args.steps, has_flashinfer)
        print(f"{name:30} {moved} ", ", ".join(f"{way} {us:.0f}" for way, us in times.items()))
        wrong += [] if is_right else [name]
    if wrong:
        sys.exit(f"tokens differ from those of the whole rows: {'; '.join(wrong)}")
    print("Every token is that of the whole row on the CPU.")


if __name__ == "__main__":
    main()
