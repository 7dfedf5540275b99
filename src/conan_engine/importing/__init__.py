"""A CoNAN that was trained elsewhere, turned into a checkpoint and held to its own outputs."""

from conan_engine.importing.conversion import Conversion, convert
from conan_engine.importing.reference import Reference
from conan_engine.importing.state import read_key_map, read_state

__all__ = ["Conversion", "Reference", "convert", "read_key_map", "read_state"]
