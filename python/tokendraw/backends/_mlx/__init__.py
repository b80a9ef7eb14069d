"""The MLX runtime."""

from .backend import from_mlx

__all__ = ["from_mlx"]
