"""Linear layers on oneDNN's kernels, in which a pass of a few rows costs little more than one row.

torch's own float32 kernel lays a weight out anew in each call of several rows. Here that is done
once, and the packed weight takes the place of the plain one. The two operators are private to
torch, and are those that its compiler emits: `pack` first tries them, and else does nothing.

Importing this needs torch.
"""

import ctypes
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

# oneDNN picks a layout for a number of rows. That for 16 is as quick as any for a single row too.
_USUAL_ROWS = 16
# Up to this many rows it is cheaper to transpose the output than to lay a shared weight out.
_FEW_ROWS = 32
# Layers that read the same input, and so can be one call.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def _packed(weight: Any) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)


def _linear(rows: Any, weight: Any, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


class _Weights:
    """Those of one layer, or of siblings end to end. The layers give up their own."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers, self._sizes = layers, [layer.out_features for layer in layers]
        self._weight = _packed(torch.cat([layer.weight.detach() for layer in layers]))
        biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
        self._bias = torch.cat(biases) if biases else None
        # The last input, and the outputs for it that no layer has taken yet.
        self._rows: Any = None
        self._outputs: dict[int, Any] = {}
        for place, layer in enumerate(layers):
            del layer.weight
            layer.packed, layer.__class__ = (self, place), _PackedLinear

    def apply(self, rows: Any, place: int) -> Any:
        if len(self._sizes) == 1:
            return _linear(rows, self._weight, self._bias)
        if rows is not self._rows or place not in self._outputs:
            output = _linear(rows, self._weight, self._bias)
            self._outputs = dict(enumerate(torch.split_with_sizes_copy(output, self._sizes, -1)))
        output = self._outputs.pop(place)
        self._rows = rows if self._outputs else None
        return output

    def restore(self) -> None:
        with torch.inference_mode(False):
            weights = [each.clone() for each in self._weight.to_dense().split(self._sizes)]
        # In this order, a pass on another thread always finds one weight or the other.
        for layer, weight in zip(self._layers, weights, strict=True):
            layer._parameters = {"weight": nn.Parameter(weight), **layer._parameters}
            layer.__class__ = nn.Linear
            vars(layer).pop("packed", None)


class _PackedLinear(nn.Linear):  # type: ignore[misc]
    """Becomes a plain layer again as soon as anything asks for its weight."""

    def forward(self, rows: Any) -> Any:
        packed = vars(self).get("packed")
        if packed is None or rows.dtype != torch.float32:
            return nn.Linear.forward(self, rows)
        if not rows.numel():
            return rows.new_empty(*rows.shape[:-1], self.out_features)
        return packed[0].apply(rows, packed[1])

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and (packed := vars(self).get("packed")):
            packed[0].restore()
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


def _can_pack(layer: Any) -> bool:
    if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter:
        return False
    return bool(
        layer.weight.is_cpu and layer.weight.dtype == torch.float32 and layer.weight.numel()
    )


def _release_memory() -> None:
    """glibc keeps freed weights for the threads that loaded them, which will never want more."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def pack(model: Any) -> bool:
    """Packs the float32 linear layers that are on the CPU, and returns whether there are any. Only
    `unpack` makes the model whole."""
    if not (
        torch.backends.mkldnn.enabled and _is_offered() and any(map(_can_pack, model.modules()))
    ):
        return False
    users = Counter(each.data_ptr() for _, each in model.named_parameters(remove_duplicate=False))
    for layer in model.modules():
        if _can_pack(layer) and users[layer.weight.data_ptr()] > 1:
            layer.__class__ = _SharedLinear
    # A parent comes before its children.
    for module in model.modules():
        for layers in ([getattr(module, name, None) for name in names] for names in _SIBLINGS):
            if all(map(_can_pack, layers)) and len(set(map(_input_and_bias, layers))) == 1:
                _Weights(layers)
        if _can_pack(module):
            _Weights([module])
            _release_memory()
    return True


def _input_and_bias(layer: Any) -> tuple[int, bool]:
    return layer.in_features, layer.bias is None


def unpack(model: Any) -> None:
    """Gives every layer its own weight back, to the bit."""
    for layer in model.modules():
        if isinstance(layer, _SharedLinear):
            layer.__class__ = nn.Linear
        elif isinstance(layer, _PackedLinear):
            layer.packed[0].restore()
            _release_memory()
