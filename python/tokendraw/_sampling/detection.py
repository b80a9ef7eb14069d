"""What `Watermark.detect` gives back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Detection:
    """`p_value` is the chance that text written without the key looks at least this marked.

    It stops at about 1e-308, and `log10_p_value` goes on. `scored_tokens` counts the tokens whose
    context had not occurred before. With none, the p-value is 1.
    """

    p_value: float
    log10_p_value: float
    scored_tokens: int
