"""Turns photos and video into embeddings, with the user's own face detector and recogniser.

`embedding.embed` lists a folder's `sources` (`suffixes`), runs tasks on `workers`, writes a `table`, and returns a
`summary`.

- Models: `packs` finds their files, and `models` loads a `detector` and a `recogniser` into ONNX Runtime (`runtime`).
  `alignment` cuts the crops, and `faces` has the records that pass between the steps.
- Photos: `images` decodes them, `photos` embeds their faces, and `subject` chooses the person's own. `landmarks` reads
  another detector's output.
- Video: `frames` decodes it, `damage` notices lost frames, `video` embeds its faces, and `tracking` links them.
- Training data: `simulation` plans each person's templates, and `degradation` makes their crops.
- Matches: `origins` reads a table's `columns` back, and `report` shows the crops.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conan_faces.embedding import embed
    from conan_faces.models import FaceModels

__all__ = ["FaceModels", "embed"]

_LAZY = {"FaceModels": "models", "embed": "embedding"}


def __getattr__(name: str) -> object:
    """Imports a name when it is first used, so that a server can run a `recogniser` without OpenCV."""
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
