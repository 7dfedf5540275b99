"""Photos and videos of drawn faces, for the models of `face_models`. A person is a number."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image


def draw(faces, size=(160, 120), background=90, look=None):
    """Returns an RGB image. Each face is (person, x and y of its centre, side), and later ones cover earlier ones.

    Each `look` changes the faces a little, as another day does. Without one, a person's faces are copies.
    """
    image = Image.new("RGB", size, (background,) * 3)
    for person, x, y, side in faces:
        pattern = np.random.default_rng(person).permutation(np.linspace(20, 235, 36)).reshape(6, 6)
        if look is not None:
            pattern = (pattern + np.random.default_rng([person, look, 1]).normal(0, 30, (6, 6))).clip(0, 255)
        face = np.dstack([np.full((6, 6), 240), pattern, np.full((6, 6), 20)]).astype(np.uint8)
        left, top = round(x - side / 2), round(y - side / 2)
        image.paste((background,) * 3, (left - 2, top - 2, left + side + 2, top + side + 2))  # parts it from others
        image.paste(Image.fromarray(face).resize((side, side), Image.Resampling.NEAREST), (left, top))
    return np.asarray(image)


def portrait(person, side=60):
    return draw([(person, 80, 60, side)])


def save_photo(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def write_people(folder, people, photos=2):
    """Writes `photos` portraits into a folder for each person, and returns the folder."""
    for person in people:
        for number in range(photos):
            save_photo(folder / f"subject-{person}" / f"{number}.png", portrait(person, 50 + 6 * number))
    return folder


def write_video(
    path, frames, rate=25, codec="ffv1", pixel_format="bgr0", prepare=lambda stream: None, ticks=None, audio=0, **muxing
):
    """Writes the images as a video, by default without loss, and with `audio` seconds of silence.

    `ticks` are the frames' times in units of 1 / `rate`. Other keywords are the container's options.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", container_options=muxing) as file:
        stream = file.add_stream(codec, Fraction(rate), pix_fmt=pixel_format)
        stream.height, stream.width = frames[0].shape[:2]
        prepare(stream)
        if audio:
            sound = file.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux(sound.encode(silence) + sound.encode())
        for number, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts, frame.time_base = number if ticks is None else int(ticks[number]), 1 / Fraction(rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path
