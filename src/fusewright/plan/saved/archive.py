"""The file: a zip of one JSON document, with the binaries and arrays that it names."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fusewright.explain import units
from fusewright.ir.errors import ArgumentError, FusewrightError
from fusewright.ir.limits import MOST_FILE_BYTES, MOST_PLAN_BYTES
from fusewright.plan.saved.encoding import Decoder, Encoder
from fusewright.system.files import replacing

#: Raise it with any change to what is written, keep a file of the old one in the tests, and go on reading that.
VERSION = 1
_DOCUMENT = "document.json"


def _require_within_limits(name: str, sizes: Mapping[str, int]) -> None:
    code = sum(size for member, size in sizes.items() if not member.startswith("arrays/"))
    for what, size, most in (("code", code, MOST_PLAN_BYTES), ("data", sum(sizes.values()), MOST_FILE_BYTES)):
        if size > most:
            raise ArgumentError(
                f"{name!r} has {units.size(size)} of {what}, and the limit is {units.size(most)}. "
                "Save a smaller function, or pass its weights as arguments."
            )


class Writer:
    def __init__(self) -> None:
        self._members: dict[str, Any] = {}

    def add(self, folder: str, content: Any) -> str:
        """Gives the name of these bytes, among the "binaries" or the "arrays"."""
        name = f"{folder}/{hashlib.sha256(content).hexdigest()[:32]}"
        self._members[name] = content
        return name

    def write(self, path: str | os.PathLike[str], kind: str, content: Any) -> None:
        encode = Encoder()
        document = {"format": f"fusewright {kind}", "version": VERSION, "content": encode(content)}
        text = json.dumps(document | {"table": encode.table}, separators=(",", ":"))
        members = {_DOCUMENT: text.encode(), **self._members}
        _require_within_limits(os.fspath(path), {name: len(content) for name, content in members.items()})
        with replacing(Path(path).resolve()) as file, zipfile.ZipFile(file, "w") as archive:
            for name, data in members.items():  # with no date, so that the same plan makes the same file
                method = zipfile.ZIP_STORED if name.startswith("arrays/") else zipfile.ZIP_DEFLATED
                archive.writestr(zipfile.ZipInfo(name), memoryview(data), method)


def _members(file: Any, name: str) -> dict[str, bytes]:
    """Sizes are checked before anything is unpacked, and no more than those is."""
    _require_within_limits(name, {"arrays/": os.fstat(file.fileno()).st_size})
    with zipfile.ZipFile(file) as archive:
        listed = {info.filename: info for info in archive.infolist()}
        _require_within_limits(name, {member: info.file_size for member, info in listed.items()})
        members = {}
        for member, info in listed.items():
            is_array = member.startswith("arrays/")
            if info.compress_type != zipfile.ZIP_STORED and (is_array or info.compress_type != zipfile.ZIP_DEFLATED):
                raise ValueError(f"{member} was packed again")
            with archive.open(info) as packed:
                members[member] = packed.read(info.file_size + 1)
        return members


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], kind: str) -> Iterator[tuple[Any, dict[str, bytes]]]:
    """The content, and the members by name. Whatever goes wrong inside is put down to the file."""
    name = os.fspath(path)
    with open(name, "rb") as file:
        try:
            members = _members(file, name)
            document = json.loads(members[_DOCUMENT])
            if document["format"] != f"fusewright {kind}":
                raise ValueError(f"it is a {document['format']!r}")
            if document["version"] != VERSION:
                raise ArgumentError(
                    f"{name!r} is in format {document['version']!r}, and this fusewright reads format {VERSION}. "
                    "Upgrade fusewright."
                )
            yield Decoder(document["table"])(document["content"]), members
        except (FusewrightError, MemoryError):
            raise
        except Exception as error:  # zipfile, zlib and json have a dozen kinds between them
            raise ArgumentError(
                f"{name!r} is not a saved {kind}, or is damaged ({type(error).__name__}: {str(error)[:200]}). "
                "Save it again."
            ) from error
