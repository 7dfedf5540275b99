"""An evaluation as one HTML page that needs no other file, no script and no network."""

from conan_engine.report.page import Report
from conan_engine.report.weights import Weighted

__all__ = ["Report", "Weighted"]
