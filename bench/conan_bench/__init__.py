"""The load generator behind `conan-engine bench`.

`workload` generates requests, and `replay` takes them from a data file. `load` sends them from threads, and `targets`
opens the engine or server that gets them. `step` computes the figures of one load, with the server's from `counters`.
`sweep` runs a series of loads, `search` finds the highest rate within a latency limit, and `sizing` turns that into a
number of servers. `report`, `comparison` and `plot` present the result.
A new figure or warning goes in `step`, and a new distribution of template lengths in `workload`.
"""
