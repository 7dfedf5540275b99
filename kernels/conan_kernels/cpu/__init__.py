"""The CPU kernels: Numba functions with explicit SIMD code.

Start with `program`, which callers use to list a network's steps and run them. `jobs` describes a batch, through the
structs in `records` and the scratch memory of `buffers`, and `schedule` splits its steps into `tasks` for the pool of
`threads`. They read the input where `rows` finds it. The arithmetic is in `statistics`, `sorting`, `pooling`, `dense`
and `tiles`, and is built on `simd`, `emit`, `compiler` and `cache`.

A new kind of step needs a constant in `records`, a kernel, a branch in `schedule._run_tasks` and a `Program` method.
"""
