"""Arrays in, arrays out: Numba kernels in `cpu`, Triton-lang kernels in `cuda`."""

STATISTICS = ("max", "min", "mean", "var", "mode", "median")
"""The order of the six statistics in every [B, 6, D] array."""
