"""What our backends share: the record of each sequence, and the checks of every call."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from .. import _native
from ._protocol import BatchBackend, Feed, Rows, is_chain

MAX_SEQUENCES = 64
_NO_ROLLBACK = "this model cannot roll back"


def check_sizes(**sizes: tuple[int | None, int]) -> None:
    """Each option of a backend is given with the most that it may be."""
    for name, (value, most) in sizes.items():
        if value is not None and not 1 <= _native.checked_count(name, value) <= most:
            raise ValueError(f"{name} must be from 1 to {most}, got {value}")


@dataclass(slots=True)
class SequenceState:
    """A sequence's kept tokens, and the nodes of its last feed until a path of them is kept."""

    tokens: list[int] = field(default_factory=list)
    nodes: Sequence[int] = ()
    parents: Sequence[int] = ()
    depths: Sequence[int] = ()

    def path_to(self, node: int) -> list[int]:
        path = []
        while node >= 0:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def drop_nodes(self) -> None:
        self.nodes = self.parents = self.depths = ()


class CheckedBackend(BatchBackend):
    """Refuses a bad call before anything changes. A subclass only moves its runtime's cache."""

    def __init__(self) -> None:
        self.max_sequences = MAX_SEQUENCES
        self.cache_tokens: int | None = None
        self._texts: defaultdict[int, SequenceState] = defaultdict(SequenceState)

    @abstractmethod
    def _run(self, feeds: Sequence[Feed]) -> Rows:
        """Runs checked feeds, whose nodes are already in `_texts`."""

    def _keep(self, sequence: int, path: Sequence[int]) -> None:
        """This and the next two are called before `_texts` changes."""

    def _cut(self, sequence: int, length: int) -> None:
        """Drops all but `length` tokens. After a failure the cache may hold more than `_texts`."""

    def _copy(self, source: int, target: int, length: int) -> None:
        """The target is empty, and `length` is reachable and not 0."""

    def _reaches(self, text: SequenceState, length: int) -> bool:
        """Whether the state after `length` tokens can still be had."""
        return self.can_roll_back or length == 0 or (length == len(text.tokens) and not text.nodes)

    def forward_batch(self, feeds: Sequence[Feed]) -> Rows:
        checked = [self._checked_nodes(feed) for feed in feeds]
        sequences = [feed.sequence for feed in feeds]
        if not feeds or len(set(sequences)) < len(feeds):
            raise ValueError(f"feeds must name one or more sequences, each once, got {sequences}")
        self._check_room(feeds)
        for sequence, (nodes, parents, depths) in zip(sequences, checked, strict=True):
            text = self._texts[sequence]
            if text.nodes:
                self._cut(sequence, len(text.tokens))
            text.nodes, text.parents, text.depths = nodes, parents, depths
        return self._run(feeds)

    def keep_path(self, sequence: int, path: Sequence[int]) -> int:
        text, above = self._text_of(sequence), -1
        for node in path:
            if not 0 <= node < len(text.parents) or text.parents[node] != above:
                raise ValueError(
                    f"path must lead down the nodes of the last forward, got {list(path)}"
                )
            above = node
        if len(path) != len(text.nodes) and not self.can_roll_back:
            raise ValueError(f"{_NO_ROLLBACK}: keep every node, or truncate to 0")
        if text.nodes:
            self._keep(sequence, path)
            text.tokens += [text.nodes[node] for node in path]
            text.drop_nodes()
        return len(text.tokens)

    def truncate_sequence(self, sequence: int, length: int) -> int:
        text = self._text_of(sequence)
        length = self._reachable(text, length)
        if length == 0 or length < len(text.tokens) or text.nodes:
            self._cut(sequence, length)
            text.drop_nodes()
            del text.tokens[length:]
        return length

    def truncate(self, length: int) -> None:
        if self._reachable(self._texts[0], length) != length:
            raise ValueError(f"{_NO_ROLLBACK}: it can only truncate to 0")
        self.truncate_sequence(0, length)

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        text = self._text_of(source)
        if self._text_of(target) is text:
            raise ValueError(f"source and target must be two sequences, got {source} for both")
        length = self._reachable(text, length)
        self.truncate_sequence(target, 0)
        if length:
            self._copy(source, target, length)
            self._texts[target].tokens = text.tokens[:length]
        return length

    def _text_of(self, sequence: int) -> SequenceState:
        if sequence not in range(self.max_sequences):
            raise ValueError(
                f"sequence must be from 0 to {self.max_sequences - 1}, got {sequence!r}"
            )
        return self._texts[sequence]

    def _reachable(self, text: SequenceState, length: int) -> int:
        if not 0 <= length <= len(text.tokens):
            raise ValueError(
                f"length must be from 0 to the {len(text.tokens)} cached tokens, got {length}"
            )
        length = _native.checked_count("length", length)
        return length if self._reaches(text, length) else 0

    def _check_room(self, feeds: Sequence[Feed]) -> None:
        # A lone text always has room for its tree, as `Backend.forward` promises.
        if self.cache_tokens is None:
            return
        held = sum(len(text.tokens) for text in self._texts.values())
        if len(feeds) == 1 and held == len(self._texts[feeds[0].sequence].tokens):
            return
        needed = held + sum(len(feed.tokens) for feed in feeds)
        if needed > self.cache_tokens:
            raise ValueError(f"{needed} tokens do not fit the cache of {self.cache_tokens}")

    def _checked_nodes(self, feed: Feed) -> tuple[list[int], list[int], Sequence[int]]:
        """A feed's ids and parents, and how many ancestors each node has."""
        text = self._text_of(feed.sequence)
        ids, parents = _native.checked_ids("tokens", feed.tokens), list(feed.parents)
        if not ids or len(parents) != len(ids):
            raise ValueError(
                f"forward needs tokens, and a parent for each: got {len(ids)} and {len(parents)}"
            )
        if max(ids) >= self.vocab_size:
            raise ValueError(f"tokens must be ids below {self.vocab_size}, got {max(ids)}")
        if len(feed.wanted) and not 0 <= min(feed.wanted) <= max(feed.wanted) < len(ids):
            raise ValueError(f"wanted must name nodes below {len(ids)}, got {list(feed.wanted)}")
        depths = range(len(ids)) if is_chain(parents) else self._tree_depths(parents)
        length = len(text.tokens) + max(depths) + 1
        if self.context_length is not None and length > self.context_length:
            raise ValueError(
                f"{length} tokens do not fit the model's context of {self.context_length}"
            )
        if text.nodes and not self._reaches(text, len(text.tokens)):
            raise ValueError(f"{_NO_ROLLBACK}: keep every node, or truncate to 0")
        return ids, parents, depths

    def _tree_depths(self, parents: Sequence[int]) -> list[int]:
        if not self.can_branch:
            raise ValueError("this model takes chains only, and the nodes make a tree")
        depths: list[int] = []
        for node, parent in enumerate(parents):
            if not -1 <= parent < node:
                raise ValueError(f"parents[{node}] must be -1 or an earlier node, got {parent}")
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return depths
