"""The device's side of one transfer: a few plain tensor operations on many rows at once.

The core's `device/query.rs` says what each part means. The binding's `arrays/queries.rs` reads it.
On CUDA, nothing here waits for the device.
"""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Floats = NDArray[np.float32]
Masks = NDArray[np.uint8] | None
Fields = Sequence[dict[str, Any]]


class Heads(NamedTuple):
    """Queries of one shape. An owner is a place among them."""

    rows: Indices
    width: int
    block: int
    top: int
    owners: Indices
    named: Indices
    masks: Masks
    is_mask_sparse: bool
    scales: Floats | None


class Weighing(NamedTuple):
    """Follow-ups that may take a mass. The first `needed` do, and the owners of measured probes."""

    rows: Indices
    width: int
    needed: int
    # As many tokens for each, with repeats.
    sent: Indices
    masks: Masks
    ceilings: Floats
    scales: Floats
    measured: int
    # For each probe. A level of NaN stands for the token's own logit.
    owners: Indices
    tokens: Indices
    levels: Floats
    bars: Floats


def to_device(torch: Any, array: Any, device: Any) -> Any:
    """Only CUDA is sure to have read the array when a copy that does not block returns."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


class Transfer:
    """Each method returns tensors of float32 and int32."""

    def __init__(self, torch: Any, logits: Any) -> None:
        self.torch, self.logits = torch, logits
        self.maxima: dict[int, Any] = {}

    def answer(self, heads: Fields, challengers: Indices, weighings: Fields) -> list[Any]:
        # Picking rows out moves them twice more, which pays only if they are few.
        reads_all = 3 * sum(len(fields["rows"]) for fields in heads) >= len(self.logits)
        parts = [part for fields in heads for part in self.heads(Heads(**fields), reads_all)]
        if len(challengers):
            parts.append(self.as_float32(self.logits[self.upload(challengers).chunk(2)]))
        return parts + [part for fields in weighings for part in self.weigh(Weighing(**fields))]

    def heads(self, group: Heads, reads_all: bool) -> list[Any]:
        """The one full read, for the maximum of each block. The top k lie in the k best blocks."""
        logits, block = self.logits[:, : group.width], group.block
        whole = group.width - group.width % block
        rows, owners, named_rows, named = self.upload_all(
            group.rows, group.owners, group.rows[group.owners], group.named
        )
        blocks = logits[:, :whole].unflatten(1, (-1, block))
        if reads_all and whole not in self.maxima:
            self.maxima[whole] = blocks.amax(2)
        maxima = self.maxima[whole][rows] if reads_all else blocks[rows].amax(2)
        parts = [self.as_float32(maxima.amax(1))]
        parts += [self.as_float32(logits[rows, whole:])] if whole < group.width else []
        parts += [self.as_float32(logits[named_rows, named])] if len(group.named) else []
        if not group.top:
            return parts
        masks = None if group.masks is None else self.upload(group.masks)[:, : whole // 8]
        values, ids, ceilings = self.top(group, blocks, rows, maxima, masks)
        parts += [values, ids.int(), ceilings]
        if group.scales is not None:
            rest = logits.index_select(0, rows).scatter_(1, ids, -inf)
            if len(group.named):
                rest.view(-1).index_fill_(0, named.add(owners, alpha=group.width), -inf)
            scales = None if (group.scales == 1).all() else self.upload(group.scales)
            rest = rest[:, :whole] if masks is None else self.mask(rest[:, :whole], masks)
            parts.append(_mass(self.weights(rest, ceilings, scales)))
        return parts

    def top(self, group: Heads, blocks: Any, rows: Any, maxima: Any, masks: Any) -> tuple[Any, ...]:
        """The best logits of each row, their ids, and a bound on all others."""
        block, total = group.block, maxima.shape[1]
        if masks is not None:
            masks = masks.unflatten(1, (-1, block // 8))
            if group.is_mask_sparse:
                blocks, masks = self.mask(blocks[rows], masks), None
                maxima, rows = blocks.amax(2), self.torch.arange(len(rows), device=rows.device)
        bounds, chosen = maxima.topk(min(group.top, total), sorted=False)
        found = blocks[rows[:, None], chosen]
        if masks is not None:
            found = self.mask(found, masks.gather(1, chosen[..., None].expand(-1, -1, block // 8)))
        values, places = found.flatten(1).topk(group.top, sorted=False)
        ids = (places % block).add_(chosen.gather(1, places // block), alpha=block)
        ceilings = values.amin(1)
        if masks is not None and group.top < total:
            # The blocks were chosen without the mask, so one that is left may hold a better token.
            ceilings = ceilings.maximum(bounds.amin(1))
        return self.as_float32(values), ids, self.as_float32(ceilings)

    def weigh(self, group: Weighing) -> list[Any]:
        torch, logits, needed = self.torch, self.logits[:, : group.width], group.needed
        rows, sent, owners, probed_rows, tokens, weighed = self.upload_all(
            group.rows,
            group.sent,
            group.owners,
            group.rows[group.owners],
            group.tokens,
            np.arange(needed, dtype=np.int64),
        )
        ceilings, scales, levels, bars = self.upload_all(
            group.ceilings, group.scales, group.levels, group.bars
        )
        if group.measured:
            own = self.as_float32(logits[probed_rows, tokens])
            levels = torch.where(levels.isnan(), own, levels)
            chosen = (levels - bars).topk(group.measured, sorted=False).indices
            weighed = torch.cat([weighed, owners[chosen]])
        rest = logits.index_select(0, rows[weighed])
        rest.scatter_(1, sent.view(len(rows), -1)[weighed], -inf)
        if group.masks is not None:
            rest = self.mask(rest, self.upload(group.masks)[weighed])
        scales = None if (group.scales == 1).all() else scales[weighed]
        weights = self.weights(rest, ceilings[weighed], scales)
        if not group.measured:
            return [_mass(weights)]
        rest, levels = self.narrowed(rest[needed:]), levels[chosen, None]
        tokens = tokens[chosen, None]
        # Of equal logits, the lower id ranks first.
        is_earlier = torch.arange(group.width, device=rest.device, dtype=torch.int32) < tokens.int()
        is_ahead = torch.where(is_earlier, rest >= levels, rest > levels)
        return [_mass(weights), chosen.int(), _mass(weights[needed:] * is_ahead)]

    def weights(self, rest: Any, ceilings: Any, scales: Any) -> Any:
        gaps = self.narrowed(rest) - ceilings[:, None]
        return (gaps if scales is None else gaps.mul_(scales[:, None])).exp_()

    def mask(self, values: Any, masks: Any) -> Any:
        """Changes `values`, whose last dimension has a bit in that of `masks`."""
        bits = self.upload(np.uint8(1) << np.arange(8, dtype=np.uint8))
        banned = ((masks[..., None] & bits) == 0).flatten(-2)
        return values.masked_fill_(banned[..., : values.shape[-1]], -inf)

    def upload(self, array: Any) -> Any:
        return to_device(self.torch, array, self.logits.device)

    def upload_all(self, *arrays: Any) -> Any:
        """One copy for all, since each has a fixed cost."""
        return self.upload(np.concatenate(arrays)).split_with_sizes(list(map(len, arrays)))

    def narrowed(self, logits: Any) -> Any:
        """In float32 at most. A finite value stays finite, as on the host."""
        torch = self.torch
        if logits.dtype != torch.float64:
            return logits
        most = torch.finfo(torch.float32).max
        return torch.where(logits.isfinite(), logits.clamp(-most, most), logits).float()

    def as_float32(self, logits: Any) -> Any:
        return self.narrowed(logits).float()


def _mass(weights: Any) -> Any:
    return weights.sum(1)
