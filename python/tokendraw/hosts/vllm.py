"""For vLLM: a logits processor for DRY, and a proposer for the releases that take one."""

from collections import defaultdict
from typing import Any

from .._native import Drafter
from ._follow import DraftFollower, Ids
from ._vllm_dry import DryProcessor

__all__ = ["DryProcessor", "Proposer"]

# A request that has been in no batch for this many steps has ended.
_PATIENCE = 16


def _key(tokens: Ids) -> tuple[int, bytes]:
    return len(tokens), tokens[-8:].tobytes()


class Proposer:
    """Name this class as the "model" of a `speculative_config` whose "method" is "custom_class".

    All requests of the engine share its `drafter`. To bring your own, or to change
    `min_probability`, subclass it.
    """

    min_probability = 0.15

    def __init__(self, vllm_config: Any) -> None:
        self.drafter = Drafter(vllm_config.model_config.get_vocab_size())
        self._max_tokens = vllm_config.speculative_config.num_speculative_tokens
        self._max_length = vllm_config.model_config.max_model_len
        # vLLM moves and reuses rows and gives no request ids, so a request is known by its text.
        self._followers: dict[DraftFollower, int] = {}
        self._step = 0

    def propose(
        self,
        sampled_token_ids: list[list[int]],
        num_tokens_no_spec: Ids,
        token_ids_cpu: Ids,
        slot_mappings: Any = None,
    ) -> list[list[int]]:
        """A chain for each row. A row's text already ends with its sampled tokens."""
        self._step += 1
        waiting = defaultdict(list)
        for follower in self._followers:
            waiting[_key(follower.seen)].append(follower)
        drafts: list[list[int]] = []
        for row, sampled in enumerate(sampled_token_ids):
            tokens = token_ids_cpu[row, : num_tokens_no_spec[row]]
            if not sampled:
                # Its prompt is still being read.
                drafts.append([])
                continue
            before = len(tokens) - len(sampled)
            alike = waiting[_key(tokens[:before])]
            found = next(
                (place for place, other in enumerate(alike) if other.leads_to(tokens)), None
            )
            follower = (
                DraftFollower(self.drafter, tokens, before) if found is None else alike.pop(found)
            )
            self._followers[follower] = self._step
            room = max(min(self._max_tokens, self._max_length - len(tokens) - 1), 0)
            drafts.append(follower.propose(tokens, room, self.min_probability))
        for follower, last_step in list(self._followers.items()):
            if self._step - last_step >= _PATIENCE:
                follower.request.finish()
                del self._followers[follower]
        return drafts
