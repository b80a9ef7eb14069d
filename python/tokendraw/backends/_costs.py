"""Rough tables of what a pass costs, from which a built-in backend's drafts are sized.

They depend on the model and its device, and never on a clock, so that a call always repeats.
`docs/performance.md` has the measurements behind them.
"""

from collections.abc import Mapping

# A pass's time in plain steps, by its draft nodes.
TORCH_PACKED = {0: 1.0, 1: 1.15, 3: 1.15, 7: 1.25, 15: 1.6, 31: 2.4, 63: 4.2}
TORCH = {0: 1.0, 1: 1.2, 3: 1.55, 7: 1.55, 15: 2.0, 31: 2.5, 63: 4.0}
ONNX = {0: 1.0, 1: 1.13, 3: 1.22, 7: 1.6, 15: 2.3, 63: 7.0}
# Not measured. A GPU's pass is bound by reading the weights until it has some tens of rows.
ACCELERATOR = {0: 1.0, 15: 1.15, 63: 1.7}
# Only the ratio of two models' plain steps matters, and that follows their weights.
_BYTES_A_SECOND = 1e10


def llama_cpp(threads: int) -> dict[int, float]:
    """Quantised rows are bound by arithmetic, which more threads share."""
    node = max(0.8 / threads, 0.1)
    return {0: 1.0, 1: 1 + 1.5 * node, 3: 1 + 3.2 * node, 63: 1 + 63 * node}


def in_seconds(curve: Mapping[int, float], weight_bytes: int) -> dict[int, float]:
    plain = 1e-3 + weight_bytes / _BYTES_A_SECOND
    return {nodes: steps * plain for nodes, steps in curve.items()}
