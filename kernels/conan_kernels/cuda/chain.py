"""Programmatic dependent launch (Hopper and later): a kernel is launched while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(CHAINED: tl.constexpr) -> None:
    """Comes before a kernel touches memory: waits for the previous kernel's results, and lets the next one launch."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
