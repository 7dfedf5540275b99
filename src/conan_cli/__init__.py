"""The `conan-engine` program: `main` lists the `commands`, which share `options` and `output`.

A command only composes the other packages, and imports them when it runs, so that `--help` starts at once.
"""
