"""Writes entries as a file of the current format, and reads a file of any format."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fusewright.ir.errors import ArgumentError, FusewrightError
from fusewright.plan.saved import archive, encoding, format1, programs, tables
from fusewright.plan.saved.bounds import require
from fusewright.plan.saved.entries import Entry


def write(path: str | os.PathLike[str], kind: str, entries: Sequence[Entry]) -> None:
    """`kind` is "plan" or "mismatch". Equal binaries and arrays are stored once."""
    blobs: dict[str, bytes | memoryview] = {"programs": b""}
    positions: dict[str, int] = {}

    def blob(folder: str, data: bytes | memoryview | None) -> int:
        if data is None:
            return tables.NONE
        name = f"{folder}/{hashlib.sha256(data).digest()[:16].hex()}"
        position = positions.setdefault(name, len(blobs))
        blobs[name] = data
        return position

    firsts, content = list[int](), []
    for entry in entries:
        weights = tuple(tables.Weight(blob("arrays", x.image), x.dtype, x.shape, x.strides) for x in entry.weights)
        builds = []
        for build in entry.builds:
            packed, described = programs.packed(build, weights, functools.partial(blob, "binaries"))
            folder = f"tables/{len(firsts)}"
            builds.append(described)
            firsts.append(len(blobs))
            blobs |= {f"{folder}/{name}": data for name, data in zip(tables.NAMES, packed, strict=True)}
        content.append({"name": entry.name, "details": entry.details, "builds": builds})
    blobs["programs"] = tables.to_bytes(firsts)
    encode = encoding.Encoder()
    document = {"format": f"fusewright {kind}", "version": archive.VERSION, "content": encode(content)}
    archive.write(path, json.dumps(document | {"table": encode.table}, separators=(",", ":")).encode(), blobs)


def _entries(document: Mapping[str, Any], blobs: Sequence[bytes]) -> list[Entry]:
    entries, firsts = [], tables.to_words(blobs[0])
    require(all(0 < first < len(blobs) for first in firsts), "a program has no tables")
    for content in encoding.decoded(document):
        builds, weights = zip(*(programs.unpacked(blobs, firsts.pop(0), x) for x in content["builds"]), strict=True)
        entries.append(Entry(content["name"], content["details"], weights[0], builds))
    return entries


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], kind: str) -> Iterator[list[Entry]]:
    """Provides the file's entries. An unexpected error inside the `with` block is reported as damage to the file."""
    name = os.fspath(path)
    with open(name, "rb") as file:
        try:
            reader = archive.Reader(file, name)
            document = json.loads(reader.member(archive.DOCUMENT))
            require(document["format"] == f"fusewright {kind}", f"it is a {document['format']!r}")
            if document["version"] not in range(1, archive.VERSION + 1):
                raise ArgumentError(
                    f"{name!r} is in format {document['version']!r}, and this fusewright reads formats 1 to "
                    f"{archive.VERSION}. Upgrade fusewright."
                )
            if document["version"] == 1:
                yield format1.migrated(document, functools.cache(reader.member))
            else:
                yield _entries(document, reader.blobs())
        except (FusewrightError, MemoryError):
            raise
        except Exception as error:  # zipfile, zlib and json have a dozen kinds between them
            raise ArgumentError(
                f"{name!r} is not a saved {kind}, or is damaged ({type(error).__name__}: {str(error)[:200]}). "
                "Save it again."
            ) from error
