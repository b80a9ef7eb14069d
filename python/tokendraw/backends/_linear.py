"""Linear layers on oneDNN's kernels, in which a pass of a few rows costs little more than one row.

torch's own float32 kernel lays a weight out anew in each call of several rows. Here that is done
once, and the packed weight takes the place of the plain one. The two operators are private to
torch, and are those that its compiler emits: `pack` first tries them, and else does nothing.

Importing this needs torch.
"""

from collections import Counter
from typing import Any

import torch
from torch import nn

# oneDNN picks a layout for a number of rows. That for 16 was the quickest from 1 row to 512.
_USUAL_ROWS = 16
# Up to this many rows it is cheaper to transpose the output than to lay a shared weight out.
_FEW_ROWS = 32


def _packed(weight: Any) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)


def _linear(rows: Any, weight: Any, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


class _PackedLinear(nn.Linear):  # type: ignore[misc]
    """Becomes a plain layer again as soon as anything asks for its weight."""

    def forward(self, rows: Any) -> Any:
        packed = vars(self).get("packed")
        if packed is None or rows.dtype != torch.float32 or not rows.numel():
            return nn.Linear.forward(self, rows)
        return _linear(rows, packed, self._parameters["bias"])

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            _restore(self)
        return nn.Module.__getattr__(self, name)


class _SharedLinear(nn.Linear):  # type: ignore[misc]
    """Its weight is the embedding's too, and so stays as it is."""

    def forward(self, rows: Any) -> Any:
        count = rows.numel() // self.in_features
        if not count or rows.dtype != torch.float32:
            return nn.Linear.forward(self, rows)
        if count == 1 or count > _FEW_ROWS or self.bias is not None:
            return _linear(rows, self.weight, self.bias)
        # oneDNN lays out only its second operand, so the few rows go there.
        output = _linear(self.weight, rows.reshape(count, -1).contiguous(), None)
        return output.t().contiguous().view(*rows.shape[:-1], -1)


def _restore(layer: Any) -> None:
    # In this order, a pass on another thread always finds one weight or the other.
    if (packed := vars(layer).get("packed")) is not None:
        with torch.inference_mode(False):
            weight = nn.Parameter(packed.to_dense())
        layer._parameters = {"weight": weight, **layer._parameters}
    layer.__class__ = nn.Linear
    vars(layer).pop("packed", None)


def _is_offered() -> bool:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    weight = torch.arange(40.0 * 24, dtype=torch.float32, device="cpu").view(40, 24) % 7
    try:
        packed = _packed(weight)
        product = _linear(weight[:3], packed, None)
        return bool(packed.to_dense().equal(weight) and product.equal(weight[:3] @ weight.t()))
    except (AttributeError, RuntimeError, TypeError):
        return False


def pack(model: Any) -> None:
    """Packs the float32 linear layers that are on the CPU. Only `unpack` makes the model whole."""
    if not (torch.backends.mkldnn.enabled and _is_offered()):
        return
    users = Counter(each.data_ptr() for _, each in model.named_parameters(remove_duplicate=False))
    for layer in model.modules():
        if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter:
            continue
        if not (layer.weight.is_cpu and layer.weight.dtype == torch.float32):
            continue
        if users[layer.weight.data_ptr()] > 1:
            layer.__class__ = _SharedLinear
        elif layer.weight.numel():
            layer.packed = _packed(layer.weight)
            del layer.weight
            layer.__class__ = _PackedLinear


def unpack(model: Any) -> None:
    """Gives every layer its own weight back, to the bit."""
    for layer in model.modules():
        if isinstance(layer, _PackedLinear | _SharedLinear):
            _restore(layer)
