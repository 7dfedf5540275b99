"""Times `embed` beside loops over insightface's `FaceAnalysis.get`, and compares their faces and rows.

    python bench/face_rates.py PACK PATH [PATH ...]

Each PATH is a video, or a folder of photos with a folder for each person. Loading the models isn't timed. The tuned
loop has the smallest detector size that finds 99.5 % as many of the wanted faces as the default sizes do. A photo's
wanted face is the one at its centre, as in LFW; in a video they are all the faces.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import pandas as pd
from insightface.app import FaceAnalysis

from conan_faces import FaceModels, embed
from conan_faces.faces import centres, unit, widths
from conan_faces.sources import find_sources
from conan_kernels.cores import usable_cores

SIZES = (96, 128, 160, 192, 256, 320, 384, 480, 640)
Found = list[tuple[np.ndarray, np.ndarray]]
"""For each image, the boxes and the rows of its wanted faces."""


def images(path: Path) -> Iterator[np.ndarray]:
    """Yields BGR images, decoded as a user of insightface would."""
    if path.is_dir():
        yield from (cv2.imread(str(photo.path)) for photo in find_sources(path).photos)
        return
    video = cv2.VideoCapture(str(path))
    while (frame := video.read()[1]) is not None:
        yield frame


def loop(peer: FaceAnalysis, path: Path) -> Found:
    found = []
    for image in images(path):
        faces = peer.get(image)
        boxes, rows = np.reshape([face.bbox for face in faces], (-1, 4)), np.array([face.embedding for face in faces])
        offsets = np.linalg.norm(centres(boxes) - np.array(image.shape[1::-1]) / 2, axis=1) / widths(boxes)
        wanted = (offsets < 0.5) & (offsets == offsets.min(initial=1)) if path.is_dir() else offsets >= 0
        found.append((boxes[wanted], rows[wanted]))
    return found


def load_peer(pack: str, path: Path, size: int | None = None) -> FaceAnalysis:
    """Loads insightface with only the two models. A tuned size has the video's shape, so that nothing is padded."""
    peer = FaceAnalysis(pack, allowed_modules=["detection", "recognition"])
    shape = np.array([1, 1] if path.is_dir() else next(images(path)).shape[1::-1])
    peer.prepare(det_size=size and tuple((np.ceil(shape / shape.max() * size / 32) * 32).astype(int).tolist()))
    return peer


def read_back(output: Path, path: Path, count: int) -> Found:
    table, rows = pd.read_csv(output.with_suffix(".csv")), np.load(output)
    image, boxes = table.index if path.is_dir() else table.frame, table[["left", "top", "right", "bottom"]].to_numpy()
    has_face = np.isfinite(rows[:, 0])
    return [(boxes[own], rows[own]) for own in ((image == index) & has_face for index in range(count))]


def cosines(ours: Found, theirs: Found) -> np.ndarray:
    """Returns the cosine of each of their faces that we found too."""
    found = []
    for (our_boxes, our_rows), (boxes, rows) in zip(ours, theirs, strict=True):
        for box, row in zip(boxes, rows, strict=True):
            distances = np.linalg.norm(centres(our_boxes) - centres(box), axis=1)
            if distances.min(initial=np.inf) < widths(box) / 2:
                found.append(unit(our_rows[distances.argmin()]) @ unit(row))
    return np.array(found)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(pack: str, models: FaceModels, path: Path, output: Path, rounds: int, sizes: list[int]) -> None:
    default = load_peer(pack, path)
    reference = loop(default, path)
    wanted = len(cosines(reference, reference))
    for size in sizes:
        if (same := len(cosines(loop(tuned := load_peer(pack, path, size), path), reference))) >= 0.995 * wanted:
            break
    else:
        print(f"{path.name}: no size finds as many faces as the default ones, so the tuned loop has the last")
    rows = embed(path, output, models).rows
    agreement = cosines(read_back(output, path, len(reference)), reference)
    batches = [np.zeros((8, 112, 112, 3), np.uint8)] * -(rows // -8)
    with ThreadPoolExecutor(usable_cores()) as pool:
        works = {
            "embed": lambda: embed(path, output, models),
            "default loop": lambda: loop(default, path),
            f"loop at size {size}": lambda: loop(tuned, path),
            "the recogniser alone": lambda: list(pool.map(models.embed, batches)),
        }
        times = [[seconds(work) for work in works.values()] for _ in range(rounds)]
    print(f"{path.name}: {len(reference):,} images, in which the default loop finds {wanted:,} wanted faces")
    for name, own in zip(works, zip(*times, strict=True), strict=True):
        ratio = median(one / first[0] for one, first in zip(own, times, strict=True))
        print(f"  {name:22}{len(reference) / median(own):7.0f} images/s; embed is {ratio:.2f} times as fast")
    print(f"  of those faces, embed finds {len(agreement):,} and the tuned loop {same:,}")
    low, share = np.percentile(agreement, 1), (agreement >= 0.98).mean()
    print(
        f"  cosine to the default loop's rows: {share:.1%} are at least 0.98; 99 % are at least {low:.3f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pack")
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="those to try for the tuned loop")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", category=FutureWarning)  # from insightface's alignment
    models = FaceModels.load(arguments.pack)
    with tempfile.TemporaryDirectory() as folder:
        for path in arguments.paths:
            measure(arguments.pack, models, path, Path(folder, "rows.npy"), arguments.rounds, arguments.sizes)


if __name__ == "__main__":
    main()
