"""Logits that stay on their device. The core decides what to fetch; this file only fetches it."""

import sys
from typing import Any

from .summaries import Fields, Indices, Transfer


class DeviceLogits:
    """A torch tensor of logits, `[rows, V]` or `[V]`, from which only small summaries are copied.

    It goes wherever rows of logits do, and gives the tokens of the whole rows. A tensor off the
    CPU is wrapped without being asked. Each call reads the tensor anew, and none changes it.
    """

    def __init__(self, tensor: Any) -> None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(tensor, torch.Tensor):
            raise TypeError(f"tensor must be a torch tensor, got {type(tensor).__name__}")
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            raise TypeError(
                f"logits must be float32, float16, bfloat16 or float64, got {tensor.dtype}"
            )
        if tensor.is_meta or tensor.layout != torch.strided:
            raise TypeError(
                "logits must be on the CPU or on a device that holds their values, as a dense "
                f"tensor, got a {str(tensor.layout).removeprefix('torch.')} one on {tensor.device}"
            )
        shape = list(tensor.shape)
        # Models give a leading batch dimension of one.
        if len(shape) not in (1, 2) and not (len(shape) == 3 and shape[0] == 1):
            raise ValueError(f"logits must have one or two dimensions, got shape {shape}")
        tensor = tensor.detach()
        self._torch = torch
        self._tensor = tensor[None] if len(shape) == 1 else tensor[0] if shape[2:] else tensor
        self._bytes_copied = self._transfers = 0

    @property
    def bytes_copied(self) -> int:
        """How many bytes have come to the host so far."""
        return self._bytes_copied

    @property
    def transfers(self) -> int:
        """How many copies brought them. Each waits for the device."""
        return self._transfers

    def __len__(self) -> int:
        return len(self._tensor)

    def __getitem__(self, row: int) -> Any:
        """One whole row, copied to the CPU."""
        return self._to_host(self._tensor[row])

    def __repr__(self) -> str:
        return (
            f"<DeviceLogits {list(self._tensor.shape)} on {self._tensor.device}: "
            f"{self._bytes_copied} bytes in {self._transfers} transfers>"
        )

    def _to_host(self, tensor: Any) -> Any:
        self._bytes_copied += tensor.numel() * tensor.element_size()
        self._transfers += 1
        return tensor.cpu()

    def _rows(self, rows: list[int]) -> Any:
        return self._to_host(self._tensor[rows])

    def _summarize(self, asked: tuple[Fields, Indices, Fields]) -> Any:
        """All the answers end to end, as 32-bit words."""
        torch = self._torch
        parts = Transfer(torch, self._tensor).answer(*asked)
        words = torch.cat([part.flatten().view(torch.int32) for part in parts])
        return self._to_host(words).numpy()
