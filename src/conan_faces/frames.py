"""Decodes a video with PyAV, and notices its cuts."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from conan_engine.errors import InputError
from conan_engine.files import PathLike
from conan_faces.damage import DamageCheck
from conan_faces.images import MAX_PIXELS, check_pixels
from conan_faces.recogniser import Pixels

_DEFAULT_RATE = 25  # frames a second, for frames that have neither timestamps nor a declared rate
_CLOCK_RESET = 1  # a timestamp so many seconds too early starts a new clock, as in joined files
_THUMBNAIL_SIZE = 32
_CUT_CHANGE, _CUT_RATIO = 10, 3  # in grey levels, and as a multiple of the change at the frames before
_ROTATIONS = {90: cv2.ROTATE_90_COUNTERCLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_CLOCKWISE}
# FFmpeg converts only these colour matrices (numbered as in ITU-T H.273). The others are read as unspecified.
_COLOUR_MATRICES, _UNSPECIFIED_MATRIX = {0, 1, 2, 4, 5, 6, 7, 9}, 2


class Frame(NamedTuple):
    """A decoded frame, still in the codec's own colours."""

    number: int  # from 0
    time: float  # seconds since the first frame
    shot: int  # the number of cuts before it
    decoded: av.VideoFrame
    pixel_aspect: float

    @property
    def nbytes(self) -> int:
        """The memory that the decoded frame holds."""
        return sum(plane.buffer_size for plane in self.decoded.planes)

    def pixels(self, converter: VideoReformatter | None = None) -> Pixels:
        """Returns the frame as a player shows it: in RGB, upright, and with square pixels."""
        width = round(self.decoded.width * self.pixel_aspect)
        image = (converter or VideoReformatter()).reformat(self.decoded, width, format="rgb24", threads=1).to_ndarray()
        turn = _ROTATIONS.get(self.decoded.rotation % 360)
        return np.asarray(image if turn is None else cv2.rotate(image, turn), np.uint8)


class Video:
    """An open video file. An `InputError` gives the reason why it can't be read, without its name."""

    def __init__(self, path: PathLike) -> None:
        # A file may really be a playlist, and FFmpeg would open the addresses in it.
        limits = {"max_pixels": str(MAX_PIXELS)}
        try:
            self._container = av.open(
                f"file:{path}",
                options=limits,
                container_options={"protocol_whitelist": "file"},
                metadata_errors="ignore",
            )
        except av.FFmpegError as error:
            raise InputError(f"it can't be opened as a video: {error.strerror}") from None
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise InputError("it has no video in a known codec")
        check_pixels(stream.width, stream.height)
        stream.codec_context.options = limits  # a stream can change its size
        stream.thread_type = "AUTO"
        self._stream, self._damage = stream, DamageCheck(path, self._container, stream)
        self.position = 0  # bytes read so far
        self.count = 0  # frames read so far
        self.fault: str | None = None  # why frames were lost or spoilt

    def frames(self) -> Iterator[Frame]:
        """Yields every frame that can be decoded and converted to RGB, and then closes the file."""
        converter, aspect = VideoReformatter(), min(max(float(self._stream.sample_aspect_ratio or 1), 0.25), 4)
        before, usual_change, shot, checked_layout = None, 0.0, 0, None
        for time, decoded in _timed(self._decoded(), 1 / float(self._stream.guessed_rate or _DEFAULT_RATE)):
            if decoded.colorspace not in _COLOUR_MATRICES:
                decoded.colorspace = _UNSPECIFIED_MATRIX
            frame = Frame(self.count, time, shot, decoded, aspect)
            try:
                if (layout := (decoded.format.name, decoded.width, decoded.height)) != checked_layout:
                    frame.pixels()  # fails here, and not in a worker
                    checked_layout = layout
                thumbnail = converter.reformat(
                    decoded, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE, "gray", interpolation="AREA", threads=1
                ).to_ndarray()
            except av.FFmpegError as error:
                self.fault = self.fault or f"its {decoded.format.name} frames can't be converted: {error.strerror}"
                continue
            change = 0.0 if before is None else cv2.norm(thumbnail, before, cv2.NORM_L1) / thumbnail.size
            shot += change > max(_CUT_CHANGE, _CUT_RATIO * usual_change)  # a moving camera changes every frame
            before, usual_change = thumbnail, 0.75 * usual_change + 0.25 * change
            self.count += 1
            yield frame._replace(shot=shot)
        if not self.count:
            self.fault = self.fault or "it has no frames"

    def _decoded(self) -> Iterator[av.VideoFrame]:
        with self._container:
            try:
                for packet in self._packets():
                    self._damage.add(packet)
                    if packet.stream is self._stream:
                        self.position = packet.pos or self.position
                        yield from self._decode(packet)
                self.fault = self._damage.fault() or self.fault
            except (av.FFmpegError, OSError) as error:
                self.fault = self.fault or error.strerror

    def _packets(self) -> Iterator["av.Packet[Any]"]:
        with suppress(IndexError):  # PyAV can raise it after the last packet, if a stream appeared midway
            yield from self._container.demux(self._stream, *self._container.streams.audio)

    def _decode(self, packet: "av.Packet[Any]") -> list[av.VideoFrame]:
        try:
            frames = self._stream.decode(packet)
        except av.FFmpegError as error:  # the next key frame may be intact
            self.fault = self.fault or error.strerror
            return []
        if any(frame.is_corrupt for frame in frames):
            self.fault = self.fault or "some of its frames have decoding errors"
        return frames


def _timed(frames: Iterator[av.VideoFrame], step: float) -> Iterator[tuple[float, av.VideoFrame]]:
    """Yields each frame with its seconds since the first. One with no usable timestamp is `step` after the last."""
    start, time = None, -step
    for frame in frames:
        stamp = frame.time
        if stamp is not None and (start is None or stamp - start < time - _CLOCK_RESET):
            start = stamp - (time + step)
        time = stamp - start if stamp is not None and start is not None and stamp - start > time else time + step
        yield time, frame
