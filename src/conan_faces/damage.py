"""Notices the parts of a video file that FFmpeg skips without an error: a missing end, or a damaged stretch."""

import os
from typing import Any, BinaryIO

import av
from av.container import InputContainer

from conan_engine.files import PathLike

_DURATION_TOLERANCE = 0.5  # seconds by which an intact file may end before its declared duration
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"  # the ids of the Matroska elements that hold the frames
_CUT_SHORT = "it is cut short"


class DamageCheck:
    """Compares the packets that were read from a file with what the file declares."""

    def __init__(self, path: PathLike, container: InputContainer, stream: av.VideoStream) -> None:
        self._path, self._container, self._stream = path, container, stream
        self._packets = self._corrupt = self._clock_resets = 0  # of the video stream
        self._last_dts: int | None = None
        self._end = 0.0  # of the longest stream, in seconds

    def add(self, packet: "av.Packet[Any]") -> None:
        """Counts a packet of the video or the audio."""
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            self._end = max(self._end, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is self._stream and (packet.size or stamp is not None):
            self._packets += 1
            self._corrupt += packet.is_corrupt
            if packet.dts is not None:
                self._clock_resets += self._last_dts is not None and packet.dts < self._last_dts
                self._last_dts = packet.dts

    def fault(self) -> str | None:
        """Returns the reason why frames are missing, if any are. Call it after the last packet."""
        if self._packets < (indexed := len(self._stream.index_entries)):
            return f"only {self._packets:,} of its {indexed:,} frames are there"
        if self._end < (declared := self._declared_duration()) - _DURATION_TOLERANCE:
            return f"{_CUT_SHORT}, at {self._end:,.1f} of {declared:,.1f} seconds"
        if self._corrupt > self._clock_resets:  # FFmpeg also flags the packet where two MPEG-TS files were joined
            return "some of its packets are incomplete"
        if "matroska" in self._container.format.name:
            with open(self._path, "rb") as file:  # noqa: PTH123
                return _matroska_fault(file)
        return None

    def _declared_duration(self) -> float:
        """Returns the seconds in an AVI or FLV header. Other formats have a better check, or only an estimate."""
        name, stream = self._container.format.name, self._stream
        if name == "avi":
            return float(stream.frames * (stream.time_base or 0))
        is_declared = name == "flv" and stream.duration is None  # an estimate from the bit rate sets the stream's too
        return (self._container.duration or 0) / av.time_base if is_declared else 0


def _matroska_fault(file: BinaryIO) -> str | None:
    """Follows the chain of elements in an MKV or WebM file, each of which starts with its id and its size.

    FFmpeg skips from a broken link to the next cluster, and the timestamps can't tell that from a variable frame rate.
    """
    position, end = 0, os.fstat(file.fileno()).st_size
    while position < end:
        file.seek(position)
        header = file.read(12).ljust(12, b"\xff")
        id_bytes = 9 - header[0].bit_length()  # a number's leading zeros give its length
        size_bytes = 9 - header[id_bytes].bit_length()
        if id_bytes > 4 or size_bytes > 8:
            return f"a part at byte {position:,} can't be read"
        unknown = (1 << 7 * size_bytes) - 1  # the size that a live recording gives
        size = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) & unknown
        position += id_bytes + size_bytes
        if header[:id_bytes] not in (_SEGMENT, _CLUSTER):
            position += size
        elif header[:id_bytes] == _SEGMENT and size not in (0, unknown):
            if position + size > end:
                return _CUT_SHORT
            end = position + size  # what follows isn't part of the video
    return f"{_CUT_SHORT}, or a part can't be read" if position > end else None
