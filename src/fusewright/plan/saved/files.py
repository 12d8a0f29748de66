"""Writes entries as a file of the current format, and reads a file of any format."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fusewright.explain.summary import Kernel
from fusewright.ir.errors import ArgumentError, FusewrightError
from fusewright.plan.saved import archive, encoding, format1, programs, tables
from fusewright.plan.saved.entries import Build, Entry, Weight
from fusewright.system import addresses

#: The attributes of a kernel that the document holds, by key. Its schedule, its nodes and its times are not saved.
_KERNEL_KEYS = {name.lstrip("_"): name for name in ("source", "ops", "bytes_moved", "_pattern", "_boundaries", "_cost")}


def _described(build: Build) -> dict[str, Any]:
    kernels = [{key: getattr(kernel, name) for key, name in _KERNEL_KEYS.items()} for kernel in build.kernels]
    return {"hints": build.executable.guards.hints, "kernels": kernels}


def write(path: str | os.PathLike[str], kind: str, entries: Sequence[Entry]) -> None:
    """`kind` is "plan" or "mismatch". Equal binaries and arrays are stored once."""
    blobs: dict[str, bytes | memoryview] = {f"tables/{name}": b"" for name in tables.TABLES.values()}
    positions: dict[str, int] = {}

    def blob(folder: str, data: bytes | memoryview | None) -> int:
        if data is None:
            return tables.NO_BLOB
        name = f"{folder}/{hashlib.sha256(data).digest()[:16].hex()}"
        position = positions.setdefault(name, len(blobs))
        blobs[name] = data
        return position

    def program(build: Build) -> tables.Program:
        return programs.to_record(build, lambda source: blob("binaries", build.binaries.get(source)))

    def weight(x: Weight) -> tables.Weight:
        return tables.Weight(blob("arrays", x.image), tables.DTYPE_CODES[x.dtype], x.shape, x.strides)

    records = [tables.Entry(x.name, tuple(map(weight, x.weights)), tuple(map(program, x.builds))) for x in entries]
    blobs |= dict(zip(blobs, tables.packed(records), strict=False))
    encode = encoding.Encoder()
    content = encode([{"details": x.details, "builds": list(map(_described, x.builds))} for x in entries])
    document = {"format": f"fusewright {kind}", "version": archive.VERSION, "content": content, "table": encode.table}
    archive.write(path, json.dumps(document, separators=(",", ":")).encode(), blobs)


def _weight(record: tables.Weight, blobs: Sequence[bytes]) -> Weight:
    dtype = programs.DTYPES[record.dtype]
    image = None if record.blob == tables.NO_BLOB else programs.at(blobs, record.blob)
    first, end = addresses.span(record.shape, record.strides, dtype.itemsize)
    if min(record.shape, default=0) < 0 or (image is not None and len(image) != end - first):
        raise ValueError(f"a weight of shape {record.shape} has the wrong number of bytes")
    return Weight(dtype, record.shape, record.strides, image)


def _build(record: tables.Program, described: Mapping[str, Any], blobs: Sequence[bytes]) -> Build:
    reader = programs.Reader(record, [kernel["source"] for kernel in described["kernels"]], described["hints"])
    executable, kernels = reader.executable(), []
    for launch, kernel in zip(executable.launches, described["kernels"], strict=True):
        saved = {name: kernel[key] for key, name in _KERNEL_KEYS.items()}
        kernels.append(Kernel(launch.code.name, _code=launch.code, _schedule=None, _number=None, **saved))
    binaries = {source: programs.at(blobs, blob) for source, blob in reader.binaries.items() if blob != tables.NO_BLOB}
    return Build(record.target, reader.target, tuple(kernels), executable, binaries)


def _entries(document: Mapping[str, Any], blobs: Sequence[bytes]) -> list[Entry]:
    entries = []
    for record, content in zip(tables.unpacked(blobs), encoding.decoded(document), strict=True):
        builds = [_build(*pair, blobs) for pair in zip(record.programs, content["builds"], strict=True)]
        entries.append(Entry(record.name, content["details"], [_weight(x, blobs) for x in record.weights], builds))
    return entries


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], kind: str) -> Iterator[list[Entry]]:
    """Provides the file's entries. An unexpected error inside the `with` block is reported as damage to the file."""
    name = os.fspath(path)
    with open(name, "rb") as file:
        try:
            reader = archive.Reader(file, name)
            document = json.loads(reader.member(archive.DOCUMENT))
            if document["format"] != f"fusewright {kind}":
                raise ValueError(f"it is a {document['format']!r}")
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
