"""The load generator behind `conan-engine bench`.

`workload` generates requests, `load` sends them from threads, and `targets` opens the engine or server that gets them.
`step` computes the figures of one load, with the server's from `counters`. `sweep` runs a series of loads, and `report`
and `plot` present the result.
A new figure or warning goes in `step`, and a new distribution of template lengths in `workload`.
"""
