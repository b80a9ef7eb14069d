"""What speculation and batching gain on a model, each beside plain decoding."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ... import Backend, Engine, Generation, Settings, generate
from ..._engine.request import checked_prompt
from .. import models, options
from .prompts import PROMPTS, WARM_UP
from .sampler import Rows

_PLAIN, _BATCHED, _ALL = "plain", "batched", "all prompts"
_ROWS_OF_EACH = 6


@dataclass
class _Tally:
    seconds: float = 0.0
    steps: int = 0
    texts: list[list[int]] = field(default_factory=list)

    def add(self, result: Generation, seconds: float) -> None:
        if result.error is not None:
            raise result.error
        self.seconds += seconds
        self.steps += result.stats.steps
        self.texts.append(result.tokens)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.texts))

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Trial:
    """No method reuses a prefix or remembers an answer, so a repeat is no easier than the first."""

    def __init__(
        self,
        model: Backend,
        draft_model: Backend | None,
        settings: Settings,
        max_tokens: int,
        costs: dict[int, float] | None = None,
    ) -> None:
        self._model, self._settings, self._max_tokens = model, settings, max_tokens
        self._prompts = {name: self._ids(text) for name, text in PROMPTS.items()}
        self._engine = Engine(model, len(PROMPTS), "off", reuse_prefix=False)
        self._methods: dict[str, dict[str, Any]] = {
            _PLAIN: {"speculate": "off"},
            "speculation": {"costs": costs},
        }
        if draft_model is not None:
            self._methods["speculation with the draft model"] = {
                "draft_model": draft_model,
                "costs": costs,
            }
        # By method and prompt.
        self._tallies: dict[tuple[str, str], _Tally] = defaultdict(_Tally)

    def _ids(self, text: str) -> list[int]:
        model = self._model
        prompt = [{"role": "user", "content": text}] if models.has_template(model) else text
        ids = checked_prompt(model, prompt, None)
        if model.context_length is not None and len(ids) >= model.context_length:
            raise ValueError(
                f"a built-in prompt has {len(ids)} tokens, which leaves no room in the model's "
                f"context of {model.context_length}"
            )
        return ids

    def real_rows(self) -> Rows:
        """The logits of each answer's first tokens. This warms the batch's passes up too."""
        rows = []

        def keep(_: Any, logits: Rows) -> Rows:
            rows.append(logits.copy())
            return logits

        prompts = self._prompts.values()
        for result in self._engine.generate(
            prompts, self._settings, 0, _ROWS_OF_EACH, processors=[keep]
        ):
            if result.error is not None:
                raise result.error
        return np.stack(rows)

    def _alone(self, method: str, ids: list[int], seed: int) -> tuple[Generation, float]:
        start = time.perf_counter()
        result = generate(
            self._model, ids, self._settings, seed, self._max_tokens, **self._methods[method]
        )
        return result, time.perf_counter() - start

    def _together(self, seed: int) -> None:
        start = time.perf_counter()
        results = self._engine.generate(
            self._prompts.values(), self._settings, [seed] * len(PROMPTS), self._max_tokens
        )
        seconds = time.perf_counter() - start
        for name, result in zip(PROMPTS, results, strict=True):
            self._tallies[_BATCHED, name].add(result, result.stats.seconds)
            self._tallies[_BATCHED, _ALL].add(result, seconds / len(results))

    def _measure(self, rounds: int) -> str | None:
        """Returns why there is no speculation, if there is none."""
        methods = list(self._methods)
        runs = len(methods) + rounds * (len(PROMPTS) * len(methods) + 1)
        with options.progress_bar(runs, "run") as bar:
            reason = None
            for method in methods:
                reason = self._alone(method, self._ids(WARM_UP), 0)[0].stats.reason or reason
                bar.update()
            for seed in range(rounds):
                for place, (name, ids) in enumerate(self._prompts.items()):
                    if place == len(PROMPTS) // 2:
                        self._together(seed)
                        bar.update()
                    # No method is always the first.
                    for method in methods[:: -1 if (seed + place) % 2 else 1]:
                        result, seconds = self._alone(method, ids, seed)
                        self._tallies[method, name].add(result, seconds)
                        self._tallies[method, _ALL].add(result, seconds)
                        bar.update()
        return reason

    def _table(self, method: str, title: str) -> None:
        tallies, gains = self._tallies, {}
        print(f"\n{title}\n{'':14}{'tokens':>8}{'plain':>9}{'this':>9}{'gain':>8}", end="")
        print("" if method == _BATCHED else f"{'tokens a step':>15}")
        for name in (*PROMPTS, _ALL):
            plain, this = tallies[_PLAIN, name], tallies[method, name]
            gains[name] = this.rate / plain.rate
            print(
                f"{name:14}{this.tokens:8}{plain.rate:9.1f}{this.rate:9.1f}{gains[name]:7.2f}x"
                + ("" if method == _BATCHED else f"{this.tokens / this.steps:15.2f}")
            )
        worst = min(PROMPTS, key=gains.__getitem__)
        same = [
            ours == plain
            for name in PROMPTS
            for ours, plain in zip(
                tallies[method, name].texts, tallies[_PLAIN, name].texts, strict=True
            )
        ]
        print(
            f"Worst case: {gains[worst]:.2f}x ({worst}). "
            f"{sum(same)} of {len(same)} answers are the same as plain decoding's."
        )

    def report(self, rounds: int) -> None:
        print(
            f"Decoding: tokens a second, prefill included, at temperature "
            f"{self._settings.temperature:g}\nAnswers: up to {self._max_tokens} tokens, "
            f"{rounds} to each prompt by each method in turn, after a warm-up",
            flush=True,
        )
        if reason := self._measure(rounds):
            print(f"No speculation: {reason}")
        for method in list(self._methods)[1:]:
            self._table(method, f"{method.capitalize()}, one prompt at a time")
        self._table(
            _BATCHED,
            f"Batching, {len(PROMPTS)} prompts at once with no speculation: "
            "each text's own speed, then the total",
        )
