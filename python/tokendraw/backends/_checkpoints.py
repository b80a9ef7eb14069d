"""Rolling back a recurrent or hybrid model, whose state cannot be cut as a KV cache can.

A runtime may be able to undo the last few tokens of a call. To go further back, a sequence returns
to a checkpoint, which is a copy of its state, and feeds the tokens since then again.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

from ._protocol import Feed, Rows, Support
from ._sequences import CheckedBackend

MOST_CHECKPOINTS = 4
# A chat template ends a prompt with a few tokens that the next turn's prompt may lack.
_PROMPT_MARGIN = 8
_INTERVAL = 256


class State(Protocol):
    """One sequence in a runtime."""

    # How many of a call's last tokens `undo` may be able to drop.
    most_undone: int

    def feed(self, tokens: Sequence[int], past: int, wanted: Sequence[int], undo: int) -> Rows:
        """Runs a chain after `past` tokens, ready to drop its last `undo`. The rows stay valid."""

    def undo(self, count: int, length: int) -> bool:
        """Drops the last call's last tokens, leaving `length`. False means that it must restore."""

    def save(self) -> Any:
        """A checkpoint. It may leave out a KV cache, which `restore` can cut."""

    def restore(self, checkpoint: Any, length: int, source: Any) -> None:
        """Takes the state that `source`, often itself, had at `length`. None is the empty text."""


class _Sequence:
    def __init__(self, state: State) -> None:
        self.state = state
        self.checkpoints: dict[int, Any] = {}
        # The tokens in the state, or None after a failed call, and how many of them it can undo.
        self.length: int | None = 0
        self.undoable = 0
        # A length that was asked for and not reached. The next text may part from this one there.
        self.fork = 0
        # The checkpoint that was taken only for the nodes that are not yet kept.
        self._passing: int | None = None

    def nearest(self, length: int) -> int:
        """The longest start of the first `length` tokens that can be had with no pass."""
        if length == self.length:
            return length
        return max((place for place in self.checkpoints if place <= length), default=0)

    def run(self, past: int, nodes: Sequence[int], wanted: Sequence[int]) -> Rows:
        # The nodes up to the first wanted one are text, and those after it may be dropped.
        end, lead = past + len(nodes), min(wanted, default=len(nodes) - 1) + 1
        marks = {self.fork} if past + _PROMPT_MARGIN < self.fork < end else set()
        if lead > 1 or past >= max(self.checkpoints, default=0) + _INTERVAL:
            marks.add(past + (max(lead - _PROMPT_MARGIN, 0) if len(wanted) else 0))
        rows: dict[int, Any] = {}
        for start, stop in pairwise(sorted({past, end, *marks})):
            droppable = min(len(nodes) - lead, stop - start) if stop == end else 0
            undo = min(droppable, self.state.most_undone, stop - start - 1)
            if start and start not in self.checkpoints and (start in marks or undo < droppable):
                self.checkpoints[start] = self.state.save()
                self._passing = None if start in marks else start
            places = sorted({node for node in wanted if start <= past + node < stop})
            chosen = [past + node - start for node in places]
            block = self._feed(nodes[start - past : stop - past], start, chosen, undo)
            if places == list(wanted) and stop == end:
                return block
            rows |= {node: block[row] for row, node in enumerate(places)}
        return [rows[node] for node in wanted]

    def _feed(self, tokens: Sequence[int], past: int, wanted: Sequence[int], undo: int) -> Rows:
        self.length = None
        rows = self.state.feed(tokens, past, wanted, undo)
        self.length, self.undoable = past + len(tokens), undo
        return rows

    def go_to(self, length: int, tokens: Sequence[int], nodes: Sequence[int] = ()) -> None:
        """Makes the state that of the first `length` of the tokens and then the nodes."""
        count = None if self.length is None else self.length - length
        self.length = None
        self.checkpoints = {at: saved for at, saved in self.checkpoints.items() if at <= length}
        is_undone = count is not None and count <= self.undoable and self.state.undo(count, length)
        if count != 0 and not is_undone:
            start = self.nearest(length)
            self.state.restore(self.checkpoints.get(start), start, self.state)
            if start < length:
                again = [*tokens[start:], *nodes[max(start - len(tokens), 0) :]]
                self._feed(again[: length - start], start, [], 0)
        self.length, self.undoable = length, 0
        self._thin()

    def _thin(self) -> None:
        places = sorted(self.checkpoints.keys() - {self._passing})
        while len(places) > MOST_CHECKPOINTS:
            # The newest stays. Of the rest, that one goes which saves the fewest tokens.
            gaps = [after - before for before, after in pairwise([0, *places[:-1]])]
            del places[gaps.index(min(gaps))]
        self.checkpoints, self._passing = {at: self.checkpoints[at] for at in places}, None


class CheckpointedBackend(CheckedBackend):
    """Runs chains on a `State` for each sequence.

    `keep_path` is exact, and feeds tokens again at once if it must, so that the engine times that
    as part of the draft's cost. A cut or a copy stops at a checkpoint, and says so.
    """

    def __init__(self, *arguments: Any) -> None:
        # A runtime's backend may follow this class among the bases, and gets the arguments.
        super().__init__(*arguments)
        self.supports: Support = "chain"
        self._sequences: dict[int, _Sequence] = {}

    @abstractmethod
    def _new_state(self) -> State:
        """The state of an empty text."""

    def _run(self, feeds: Sequence[Feed]) -> Rows:
        blocks = []
        for feed in feeds:
            text = self._texts[feed.sequence]
            if feed.sequence not in self._sequences:
                self._sequences[feed.sequence] = _Sequence(self._new_state())
            sequence = self._sequences[feed.sequence]
            if sequence.length is None:
                sequence.go_to(len(text.tokens), text.tokens)
            blocks.append(sequence.run(len(text.tokens), text.nodes, feed.wanted))
        if len(blocks) == 1:
            return blocks[0]
        return [block[row] for block in blocks for row in range(len(block))]

    def _keep(self, sequence: int, path: Sequence[int]) -> None:
        text = self._texts[sequence]
        self._sequences[sequence].go_to(len(text.tokens) + len(path), text.tokens, text.nodes)

    def _cut(self, sequence: int, length: int) -> None:
        if length == 0:
            self._sequences.pop(sequence, None)
        else:
            self._sequences[sequence].go_to(length, self._texts[sequence].tokens)

    def _copy(self, source: int, target: int, length: int) -> None:
        old, new = self._sequences[source], _Sequence(self._new_state())
        checkpoint = old.checkpoints[length] if length in old.checkpoints else old.state.save()
        new.state.restore(checkpoint, length, old.state)
        earlier = {at: saved for at, saved in old.checkpoints.items() if at < length}
        new.checkpoints, new.length = earlier | {length: checkpoint}, length
        self._sequences[target] = new

    def _nearest(self, sequence: int, length: int) -> int:
        length = self._reachable(self._text_of(sequence), length)
        return length and self._sequences[sequence].nearest(length)

    def _note_fork(self, sequence: int, asked: int, reached: int) -> int:
        if reached < asked:
            if sequence not in self._sequences:
                self._sequences[sequence] = _Sequence(self._new_state())
            self._sequences[sequence].fork = asked
        return reached

    def truncate_sequence(self, sequence: int, length: int) -> int:
        is_whole = length == len(self._text_of(sequence).tokens)
        reached = length if is_whole else self._nearest(sequence, length)
        return self._note_fork(sequence, length, super().truncate_sequence(sequence, reached))

    def truncate(self, length: int) -> None:
        super().truncate_sequence(0, length)

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        reached = self._nearest(source, length)
        if source != target:
            # Another text with the same start may have a checkpoint further along it.
            wanted = self._texts[source].tokens
            for other, sequence in self._sequences.items():
                at = sequence.nearest(min(length, len(self._texts[other].tokens)))
                if (
                    other != target
                    and at > reached
                    and self._texts[other].tokens[:at] == wanted[:at]
                ):
                    source, reached = other, at
        reached = super().copy_prefix(source, target, reached)
        return self._note_fork(target, length, reached)
