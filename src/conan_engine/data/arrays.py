"""Files of named arrays: .npy, .npz, .pt and safetensors. Checksums are checked, and no code in a file ever runs."""

from __future__ import annotations

import json
import shutil
import struct
import tempfile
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
from numpy.typing import NDArray

from conan_engine.arguments import type_fault
from conan_engine.data import file_array
from conan_engine.data.file_array import Stored, read_array
from conan_engine.data.scratch import blocks_of, stacked
from conan_engine.errors import ConanError, InputError, needs_extra
from conan_engine.files import check_torch_file, temporary_folder

Arrays = dict[str, Callable[[], Stored]]
"""Each array is read when it is called for, so one that can't be read spoils no other."""

_SAFETENSORS_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}
_SAFETENSORS_TYPES |= {"I16": "<i2", "I8": "i1", "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8", "BOOL": "?"}
_DAMAGE: tuple[type[Exception], ...] = (
    ValueError,
    TypeError,
    KeyError,
    EOFError,
    SyntaxError,
    TokenError,
    struct.error,
)
_ZIP_DAMAGE = (*_DAMAGE, zipfile.BadZipFile, zlib.error, OSError, RuntimeError)
_READ_BYTES = 1 << 20
_NOT_DENSE = (ValueError, TypeError, RuntimeError)


class _NotAnArrayError(InputError):
    """An entry of an undamaged file that is something else than an array of numbers or text."""


def open_arrays(path: Path) -> Arrays:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.suffix.lower() not in ARRAY_FORMATS:
        kinds = f"a {', '.join(ARRAY_FORMATS)} or HDF5 file, a CSV, Parquet or JSON table, or a folder"
        raise InputError(f"{path}: embeddings must be in {kinds}")
    return ARRAY_FORMATS[path.suffix.lower()](path)


def pick_rows(path: Path, arrays: Arrays, key: str | None) -> Stored:
    """The array named `key`, or else the only one that can be the embeddings."""
    if key is not None and list(arrays) != [""]:
        if key not in arrays:
            raise InputError(f"{path}: no array is named {key!r}: it has {_listed(arrays)}")
        return _squeezed(arrays[key]())
    if len(arrays) == 1:
        return _squeezed(next(iter(arrays.values()))())
    fitting = {}
    for name, read in arrays.items():
        try:
            array = _squeezed(read())
        except _NotAnArrayError:
            continue
        if array.ndim == 2 and array.dtype.kind == "f":
            fitting[name] = array
    if len(fitting) != 1:
        raise InputError(f"{path}: say with --key which array holds the embeddings: it has {_listed(arrays)}")
    return fitting.popitem()[1]


def require_rows(source: object, rows: Any, may_be_empty: bool = False) -> None:
    if len(rows.shape) != 2 or not (may_be_empty or all(rows.shape)):
        raise InputError(f"{source}: its shape is {list(rows.shape)}, but it must be [rows, D], and not empty")
    if rows.dtype.kind != "f":
        raise InputError(f"{source}: it {type_fault(rows.dtype)}")


def _squeezed(array: Stored) -> Stored:
    """[N, D] from [N, 1, D] or [N, D, 1, 1], which is what stacking a network's outputs gives."""
    widths = [size for size in array.shape[1:] if size != 1]
    return array.reshape(len(array), *widths) if array.ndim > 2 and len(widths) == 1 else array


def _listed(arrays: Arrays) -> str:
    return ", ".join(map(repr, list(arrays)[:10])) + (", ..." if len(arrays) > 10 else "") if arrays else "none"


@contextmanager
def _refusing(
    message: str, kinds: tuple[type[Exception], ...] = _DAMAGE, refusal: type[InputError] = InputError
) -> Iterator[None]:
    # A library's own message can quote the file's bytes, which may be an embedding.
    try:
        yield
    except ConanError:
        raise
    except kinds:
        raise refusal(message) from None


def _read_npy(file: IO[bytes], size: int) -> Stored:
    """The .npy content of `size` bytes that starts at the file's position."""
    npy, end = np.lib.format, file.tell() + size
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    # The format has no checksum, but most damage to its header shows in the size.
    if dtype.hasobject or file.tell() + dtype.itemsize * prod(shape) != end:
        raise ValueError("pickled, or of another size than its header says")
    return read_array(file, dtype, shape, file.tell(), is_fortran)


def _open_npy(path: Path) -> Arrays:
    with _refusing(f"{path}: not a complete .npy file of numbers, as numpy.save writes one"), path.open("rb") as file:
        array = _read_npy(file, path.stat().st_size)
    return {"": lambda: array}


def _open_npz(path: Path) -> Arrays:
    def read(member: zipfile.ZipInfo) -> Stored:
        fault = "isn't a plain array, or holds pickled objects: save text with .astype(str)"
        with _refusing(f"{path}: {member.filename!r} {fault}", _DAMAGE, _NotAnArrayError), path.open("rb") as file:
            if member.compress_type == zipfile.ZIP_STORED:
                # The data follows the member's local header, which ends with the sizes of two fields.
                file.seek(member.header_offset + 26)
                file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
                return _read_npy(file, member.file_size)
            with zipfile.ZipFile(file) as archive, archive.open(member) as packed, tempfile.TemporaryFile() as copy:
                with _refusing(damaged, (zipfile.BadZipFile, zlib.error, EOFError)):
                    shutil.copyfileobj(packed, copy)
                copy.seek(0)
                return _read_npy(copy, member.file_size)

    damaged = f"{path}: it is damaged: its contents don't match their checksums"
    with path.open("rb") as file:
        with _refusing(f"{path}: not a complete .npz file, as numpy.savez writes one", _ZIP_DAMAGE):
            archive = zipfile.ZipFile(file)
        with _refusing(damaged, _ZIP_DAMAGE):
            for member in archive.infolist():
                if b"PK\1\2" in member.comment + member.extra:  # a wrong length has swallowed the next members
                    raise zipfile.BadZipFile
                with archive.open(member) as contents:  # which checks the name, and at its end the CRC
                    while member.compress_type == zipfile.ZIP_STORED and contents.read(_READ_BYTES):
                        pass
    return {member.filename.removesuffix(".npy"): cache(partial(read, member)) for member in archive.infolist()}


def _open_safetensors(path: Path) -> Arrays:
    # The library copies a tensor into memory and has no bfloat16 for NumPy, so it only checks the file.
    with needs_extra("serve"):
        from safetensors import SafetensorError, safe_open

    def read(name: str) -> Stored:
        kind, shape, (first, _) = (header[name][field] for field in ("dtype", "shape", "data_offsets"))
        if kind not in _SAFETENSORS_TYPES:
            raise _NotAnArrayError(f"{path}: {name!r} is {kind}, which can't be read")
        with path.open("rb") as file:
            array = read_array(file, _SAFETENSORS_TYPES[kind], tuple(shape), start + first)
        return _from_bfloat16(array) if kind == "BF16" else array

    with _refusing(f"{path}: not a complete safetensors file", (SafetensorError,)), safe_open(path, "numpy") as checked:
        names = checked.keys()
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return {name: partial(read, name) for name in names}


def _from_bfloat16(bits: Stored) -> NDArray[Any]:
    def widened(block: NDArray[np.uint16]) -> NDArray[np.float32]:
        return (block.astype(np.uint32) << 16).view(np.float32)

    bits = _squeezed(bits)
    return stacked(map(widened, blocks_of(bits))) if bits.ndim == 2 else widened(np.asarray(bits))


def _open_torch(path: Path) -> Arrays:
    with needs_extra("train"):
        import torch

    def read(name: str, value: Any) -> NDArray[Any]:
        with _refusing(f"{path}: {name or 'its content'!r} isn't one dense array", _NOT_DENSE, _NotAnArrayError):
            if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
                value = torch.stack(value)
            if not isinstance(value, torch.Tensor):
                return np.asarray(value)
            if value.dtype is torch.bfloat16:
                return _from_bfloat16(value.detach().view(torch.uint16).numpy())
            return value.numpy(force=True)

    check_torch_file(path)
    with temporary_folder() as folder:
        # torch can leave a large file on disk only by mapping it. So it gets a private copy, which nobody can change.
        is_mapped = zipfile.is_zipfile(path) and path.stat().st_size > file_array.IN_MEMORY_BYTES
        source = shutil.copyfile(path, folder / "copy.pt") if is_mapped else path
        # A damaged pickle can raise anything.
        with _refusing(f"{path}: not a tensor, or a dict of tensors and lists, as torch.save writes one", (Exception,)):
            saved = torch.load(source, map_location="cpu", weights_only=True, mmap=is_mapped)
    named = saved if isinstance(saved, Mapping) else {"": saved}
    return {str(name): partial(read, name, value) for name, value in named.items()}


ARRAY_FORMATS: dict[str, Callable[[Path], Arrays]] = {
    ".npy": _open_npy,
    ".npz": _open_npz,
    ".pt": _open_torch,
    ".pth": _open_torch,
    ".safetensors": _open_safetensors,
}
