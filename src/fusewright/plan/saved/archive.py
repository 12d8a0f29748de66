"""The container: a zip file whose binary members can also be found without understanding zip.

Such a member, a blob, is stored uncompressed at a multiple of 64 bytes. A `_PLACE` is its offset in the file, its size
and its CRC-32. The zip's comment, which is the last 40 bytes of the file, holds the magic bytes, the format's version,
and the place of the index. The index is an array of the places of all other blobs.
"""

from __future__ import annotations

import os
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from fusewright.explain import units
from fusewright.ir.errors import ArgumentError
from fusewright.ir.limits import MOST_FILE_BYTES, MOST_PLAN_BYTES
from fusewright.plan.saved.bounds import require
from fusewright.system.files import replacing

#: Raise it with any change to what is written, keep a file of the old format in the tests, and go on reading that.
VERSION = 2
DOCUMENT = "document.json"
_HEADER = b"FWPLAN\r\n" + VERSION.to_bytes(8, "little")
_PLACE = struct.Struct("<QQQ")
_ALIGNMENT = 64
#: The bytes of a zip member's local header with its zip64 sizes, and the id of the extra field that pads it.
_LOCAL_HEADER_BYTES, _PADDING_ID = 30 + 20, 0xD935


def _require_within_limits(name: str, sizes: Mapping[str, int]) -> None:
    code = sum(size for member, size in sizes.items() if not member.startswith("arrays/"))
    for what, size, most in (("code", code, MOST_PLAN_BYTES), ("data", sum(sizes.values()), MOST_FILE_BYTES)):
        if size > most:
            raise ArgumentError(
                f"{name!r} has {units.size(size)} of {what}, and the limit is {units.size(most)}. "
                "Unless the file is damaged, save a smaller function, or pass its weights as arguments."
            )


def write(path: str | os.PathLike[str], document: bytes, blobs: Mapping[str, bytes | memoryview]) -> None:
    """The blobs are by member name, in the index's order. No member has a date, so equal plans give equal files."""
    _require_within_limits(os.fspath(path), {name: len(data) for name, data in {DOCUMENT: document, **blobs}.items()})
    with replacing(Path(path).resolve()) as file, zipfile.ZipFile(file, "w") as archive:

        def stored(name: str, data: bytes | memoryview) -> bytes:
            info, padding = zipfile.ZipInfo(name), -(file.tell() + _LOCAL_HEADER_BYTES + len(name) + 4) % _ALIGNMENT
            info.extra = struct.pack(f"<HH{padding}x", _PADDING_ID, padding)
            with archive.open(info, "w", force_zip64=True) as member:
                offset = file.tell()
                member.write(data)
            info.extra = b""  # the central directory needs no padding
            return _PLACE.pack(offset, len(data), info.CRC)

        archive.writestr(zipfile.ZipInfo(DOCUMENT), document, zipfile.ZIP_DEFLATED)
        archive.comment = _HEADER + stored("index", b"".join([stored(*blob) for blob in blobs.items()]))


class Reader:
    """Sizes are checked before anything is unpacked, and nothing is unpacked beyond its stated size."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        _require_within_limits(name, {"arrays/": self._size})
        self._zip = zipfile.ZipFile(file)
        _require_within_limits(name, {info.filename: info.file_size for info in self._zip.infolist()})

    def member(self, name: str) -> bytes:
        info, is_array = self._zip.getinfo(name), name.startswith("arrays/")
        allowed = [zipfile.ZIP_STORED] if is_array else [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]
        require(info.compress_type in allowed, f"{name} was packed again")
        with self._zip.open(info) as packed:
            return packed.read(info.file_size + 1)

    def blobs(self) -> list[bytes]:
        """It finds them through the index, as a reader that knows nothing of zip would."""
        self._file.seek(-len(_HEADER) - _PLACE.size, os.SEEK_END)
        require(
            self._file.read(len(_HEADER)) == _HEADER, "its last bytes were changed, or it was cut short or packed again"
        )
        places = list(_PLACE.iter_unpack(self._blob(*_PLACE.unpack(self._file.read()))))
        require(sum(size for _, size, _ in places) <= self._size, "its blobs overlap")
        return [self._blob(*place) for place in places]

    def _blob(self, offset: int, size: int, checksum: int) -> bytes:
        if offset % _ALIGNMENT or offset + size > self._size:
            raise ValueError(f"no blob of {size} bytes can be at offset {offset}")
        self._file.seek(offset)
        data = self._file.read(size)
        require(zlib.crc32(data) == checksum, f"the blob at offset {offset} has a wrong checksum")
        return data
