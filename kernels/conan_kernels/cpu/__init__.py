"""The CPU kernels: Numba functions with explicit SIMD code.

Start with `program`, which callers use to list a network's steps and run them. `schedule` splits those steps into
`tasks` for the pool of `threads`, through the structs in `records` and the scratch memory of `buffers`. They read the
input where `rows` finds it. The arithmetic is in `statistics`, `sorting`, `pooling`, `dense` and `tiles`, and is built
on `simd`, `emit`, `compiler` and `cache`.

A new kind of step needs a constant in `records`, a kernel, a branch in `schedule.run_tasks` and a `Program` method.
"""
