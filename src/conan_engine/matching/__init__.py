"""Searches a gallery, and sets the threshold below which a probe has no match. It needs only NumPy.

`top_k` is the search, and `calibration` sets a threshold from people who aren't enrolled. Both take datasets, whose
vectors may stay on disk. `arrays` offers the same two functions on plain arrays.
"""

from conan_engine.matching.arrays import calibrate, search
from conan_engine.matching.calibration import Calibration
from conan_engine.matching.top_k import Matches

__all__ = ["Calibration", "Matches", "calibrate", "search"]
