"""The device's side of a summary: a few plain tensor operations on many rows at once.

The core's `device/query.rs` says what each part means. The binding's `arrays/device.rs` reads them.
"""

from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Floats = NDArray[np.float32]


class Queries(NamedTuple):
    """Queries of one shape. A place is an index into their rows, laid end to end."""

    rows: Indices
    width: int
    top: int
    named: Indices
    # Which queries have a mask, and the bytes of those masks.
    masked: Indices
    masks: NDArray[np.uint8]
    scales: Floats | None
    # A row of probes for each query: places, logits (NaN for their own) and bars (inf for padding).
    probes: tuple[Indices, Floats, Floats] | None
    probed: int


def to_device(torch: Any, array: Any, device: Any) -> Any:
    """Only CUDA is sure to have read the array when a copy that does not block returns."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def summarize(torch: Any, logits: Any, queries: Queries) -> list[Any]:
    """Tensors of float32 and int32. On CUDA, nothing here waits for the device."""

    def upload(array: Any) -> Any:
        return to_device(torch, array, logits.device)

    # This is a copy, so tokens can be struck out of it until only the rest is left.
    rest = _as_float32(torch, logits[:, : queries.width].index_select(0, upload(queries.rows)))
    parts, flat = [rest.amax(1)], rest.view(-1)
    if len(queries.masked):
        bits = upload(np.uint8(1) << np.arange(8, dtype=np.uint8))
        masks = upload(queries.masks).view(len(queries.masked), -1, 1)
        masked, banned = upload(queries.masked), ((masks & bits) == 0).flatten(1)
        rest[masked] = rest[masked].masked_fill(banned[:, : queries.width], -inf)
    if queries.probes:
        places, levels, bars = map(upload, queries.probes)
        levels = torch.where(levels.isnan(), flat[places], levels)
    if len(queries.named):
        named = upload(queries.named)
        parts.append(flat[named])
        flat.index_fill_(0, named, -inf)
    if queries.top:
        values, ids = rest.topk(queries.top + 1)
        ceilings = values[:, -1:]
        parts += [values[:, :-1], ids[:, :-1].int()]
    else:
        ceilings = rest.amax(1, keepdim=True)
    parts.append(ceilings)
    if queries.scales is None:
        return parts
    if queries.top:
        rest.scatter_(1, ids[:, :-1], -inf)
    weights = (rest - ceilings).mul_(upload(queries.scales)[:, None]).exp_()
    parts.append(_mass(weights))
    if queries.probes:
        chosen = (levels - bars).topk(queries.probed).indices
        levels, tokens = levels.gather(1, chosen), places.gather(1, chosen) % queries.width
        ids = torch.arange(queries.width, device=logits.device)
        parts.append(chosen.int())
        for level, token in zip(levels.split(1, 1), tokens.split(1, 1), strict=True):
            # Of equal logits, the lower id ranks first.
            parts.append(_mass(weights * torch.where(ids < token, rest >= level, rest > level)))
    return parts


def _mass(weights: Any) -> Any:
    return weights.sum(1)


def _as_float32(torch: Any, logits: Any) -> Any:
    if logits.dtype == torch.float64:
        # A finite value stays finite, as on the host.
        most = torch.finfo(torch.float32).max
        logits = torch.where(logits.isfinite(), logits.clamp(-most, most), logits)
    return logits.float().contiguous()
