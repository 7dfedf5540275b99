"""Numba kernels with explicit vector code. `program` is the way in; the other modules are its parts."""
