"""Converts a CoNAN that was trained elsewhere into a checkpoint, and verifies it against that model's outputs.

`state` reads the file and maps its keys to ours, `conversion` rearranges the tensors, and `reference` verifies the
result. A new file format goes in `state`, and a new tensor layout is a name there and a step in `conversion`.
"""

from conan_engine.importing.conversion import Conversion, convert
from conan_engine.importing.reference import Reference
from conan_engine.importing.state import read_key_map, read_state

__all__ = ["Conversion", "Reference", "convert", "read_key_map", "read_state"]
