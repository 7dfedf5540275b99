"""Readers of array files: .npy, .npz, safetensors and .pt. They verify checksums, and never run code from a file."""

import json
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from conan_engine.arguments import Floats
from conan_engine.data.scratch import blocks_of, row_spans, stacked
from conan_engine.errors import ConanError, InputError, needs_extra
from conan_engine.files import check_torch_file, temporary_folder

IN_MEMORY_BYTES = 64 << 20
"""An array up to this size is read at once. A larger one stays on disk."""

_SAFETENSORS_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}
_SAFETENSORS_TYPES |= {"I16": "<i2", "I8": "i1", "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8", "BOOL": "?"}
_PARSE_ERRORS = (ValueError, TypeError, KeyError, EOFError, SyntaxError, TokenError, struct.error)
_ZIP_ERRORS = (*_PARSE_ERRORS, zipfile.BadZipFile, zlib.error, OSError, RuntimeError)
_DAMAGED = "it is damaged: its contents don't match their checksums"


class NotAnArrayError(InputError):
    """An entry of an undamaged file that isn't an array of numbers or text."""


class FileArray:
    """A C-ordered array that stays in its file. Indexing its first axis reads those rows. Threads may share it.

    It isn't memory-mapped, because a mapped file that shrinks ends the process with a bus error, and one that is
    overwritten silently gives other rows.
    """

    def __init__(self, file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...], offset: int) -> None:
        self.dtype, self.shape, self.ndim = dtype, shape, len(shape)
        self._name, self._offset = file.name, offset
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._size_and_time()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> NDArray[Any]:
        """Returns the rows that NumPy would for an integer, a slice, a mask or a list of indices."""
        if isinstance(index, slice) and index.step is None:
            rows = range(len(self))[index]
            return self._read([rows.start], [len(rows)])
        is_plain = isinstance(index, np.ndarray) and index.dtype.kind == "i"
        if not (is_plain and ((index >= 0) & (index < len(self))).all()):
            index = np.arange(len(self))[index]
        flat = np.ravel(index)
        starts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)  # of each run of consecutive rows
        counts = np.diff(starts, append=len(flat))
        return self._read(flat[starts].tolist(), counts.tolist()).reshape(index.shape + self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes a copy or a pickle hold the values, as a descriptor means nothing to another process."""
        return np.asarray, (self[:],)

    def _read(self, firsts: list[int], counts: list[int]) -> NDArray[Any]:
        out = np.empty((sum(counts), *self.shape[1:]), self.dtype)
        unread, row_bytes = out.reshape(-1).view(np.uint8).data, out[:1].nbytes
        for first, count in zip(firsts, counts, strict=True):
            position, left = self._offset + first * row_bytes, count * row_bytes
            while left and (got := os.preadv(self._descriptor, [unread[:left]], position)):
                unread, position, left = unread[got:], position + got, left - got
        if len(unread) or self._size_and_time() != self._version:
            raise InputError(f"{self._name}: it changed while it was being read")
        return out

    def _size_and_time(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


Matrix = NDArray[Any] | FileArray
Arrays = dict[str, Callable[[], Matrix]]
"""A function for each array of a file, which reads it. An entry that can't be read thus spoils no other."""


def open_npy(path: Path) -> Arrays:
    """Opens a .npy file, whose one array has an empty name."""
    with _refusing(f"{path}: not a complete .npy file of numbers, as numpy.save writes one"), path.open("rb") as file:
        array = _read_npy(file, path.stat().st_size)
    return {"": lambda: array}


def open_npz(path: Path) -> Arrays:
    """Opens a .npz file. An uncompressed member is read in place, and a compressed one from a temporary copy."""

    def read(member: zipfile.ZipInfo) -> Matrix:
        fault = f"{member.filename!r} isn't a plain array, or holds pickled objects: save text with .astype(str)"
        with _refusing(fault, refusal=NotAnArrayError), path.open("rb") as file:
            if member.compress_type == zipfile.ZIP_STORED:
                # The data follows the member's local header, which ends with the sizes of two fields.
                file.seek(member.header_offset + 26)
                file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
                return _read_npy(file, member.file_size)
            with zipfile.ZipFile(file) as archive, archive.open(member) as packed, tempfile.TemporaryFile() as copy:
                with _refusing(_DAMAGED, (zipfile.BadZipFile, zlib.error, EOFError)):
                    shutil.copyfileobj(packed, copy)
                copy.seek(0)
                return _read_npy(copy, member.file_size)

    with path.open("rb") as file:
        with _refusing(f"{path}: not a complete .npz file, as numpy.savez writes one", _ZIP_ERRORS):
            archive = zipfile.ZipFile(file)
        with _refusing(f"{path}: {_DAMAGED}", _ZIP_ERRORS):
            for member in archive.infolist():
                if b"PK\1\2" in member.comment + member.extra:  # a wrong length has swallowed the next members
                    raise zipfile.BadZipFile
                with archive.open(member) as contents:  # which checks the name, and at its end the CRC
                    while member.compress_type == zipfile.ZIP_STORED and contents.read(1 << 20):
                        pass
    return {member.filename.removesuffix(".npy"): cache(partial(read, member)) for member in archive.infolist()}


def open_safetensors(path: Path) -> Arrays:
    """Opens a safetensors file. The library only checks it, as it copies tensors into memory and lacks bfloat16."""
    with needs_extra("serve"):
        from safetensors import SafetensorError, safe_open

    def read(name: str) -> Matrix:
        entry = header[name]
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise NotAnArrayError(f"{name!r} is {entry['dtype']}, which can't be read")
        dtype = np.dtype(_SAFETENSORS_TYPES[entry["dtype"]])
        with path.open("rb") as file:
            array = _read_array(file, dtype, entry["shape"], start + entry["data_offsets"][0])
        return _from_bfloat16(array) if entry["dtype"] == "BF16" else array

    with _refusing(f"{path}: not a complete safetensors file", SafetensorError), safe_open(path, "numpy") as checked:
        names = checked.keys()
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return {name: partial(read, name) for name in names}


def open_torch(path: Path) -> Arrays:
    """Opens a file of `torch.save` that holds a tensor, a list of tensors, or a dict of tensors and lists."""
    with needs_extra("train"):
        import torch

    def read(name: str, value: Any) -> Matrix:
        with _refusing(f"{name or 'its content'!r} isn't one dense array", _ZIP_ERRORS, NotAnArrayError):
            if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
                value = torch.stack(value)
            is_bfloat16 = getattr(value, "dtype", None) is torch.bfloat16
            if isinstance(value, torch.Tensor):
                value = (value.detach().view(torch.uint16) if is_bfloat16 else value).numpy(force=True)
            array = np.asarray(value)
        array = array.reshape(_squeezed(array.shape))
        return _from_bfloat16(array) if is_bfloat16 else array

    check_torch_file(path)
    with temporary_folder() as folder:
        # torch can leave a large file on disk only by mapping it. So it gets a private copy, which nobody can change.
        is_mapped = zipfile.is_zipfile(path) and path.stat().st_size > IN_MEMORY_BYTES
        source = shutil.copyfile(path, folder / "copy.pt") if is_mapped else path
        # A damaged pickle can raise anything.
        with _refusing(f"{path}: not a tensor, or a dict of tensors and lists, as torch.save writes one", Exception):
            saved = torch.load(source, map_location="cpu", weights_only=True, mmap=is_mapped)
    named = saved if isinstance(saved, Mapping) else {"": saved}
    return {str(name): partial(read, name, value) for name, value in named.items()}


@contextmanager
def _refusing(message: str, errors: Any = _PARSE_ERRORS, refusal: type[InputError] = InputError) -> Iterator[None]:
    """Replaces a library's `errors`, whose messages can quote the file's bytes and so an embedding."""
    try:
        yield
    except ConanError:
        raise
    except errors:
        raise refusal(message) from None


def _read_npy(file: IO[bytes], size: int) -> Matrix:
    """Reads the .npy content of `size` bytes that starts at the file's position."""
    end = file.tell() + size
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    # The format has no checksum, but most damage to its header shows in the size.
    is_complete = file.tell() + dtype.itemsize * prod(shape) == end
    if dtype.hasobject or not is_complete or min(shape, default=0) < 0:
        raise ValueError("pickled, or of another size than its header says")
    return _read_array(file, dtype, shape, file.tell(), is_fortran)


def _read_array(file: IO[bytes], dtype: np.dtype[Any], shape: Any, offset: int, is_fortran: bool = False) -> Matrix:
    """Returns the array at `offset`: in memory if it is small, and otherwise on disk."""
    shape = _squeezed(shape)
    values = FileArray(file, dtype, (prod(shape),), offset)
    if len(values) * dtype.itemsize <= IN_MEMORY_BYTES or not shape:
        return values[:].reshape(shape, order="F" if is_fortran else "C")
    if not (is_fortran and len(shape) == 2 and dtype.kind == "f"):  # only a matrix of floats is ever indexed by row
        return FileArray(file, dtype, shape, offset)
    # Each row is spread over the whole file, so the matrix is copied in row order.
    column_starts = range(0, len(values), shape[0])
    return stacked(
        np.stack([values[start + span.start : start + span.stop] for start in column_starts], 1)
        for span in row_spans(*shape)
    )


def _squeezed(shape: Any) -> tuple[int, ...]:
    """Returns (N, D) for [N, 1, D] or [N, D, 1, 1], which stacking a network's outputs gives, and else the shape."""
    widths = [size for size in shape[1:] if size != 1]
    return (shape[0], *widths) if len(widths) == 1 else tuple(shape)


def _from_bfloat16(bits: Matrix) -> Floats:
    def widened(block: NDArray[np.uint16]) -> Floats:
        return (block.astype(np.uint32) << 16).view(np.float32)

    return stacked(map(widened, blocks_of(bits))) if bits.ndim == 2 else widened(np.asarray(bits))
