"""Binaries, plans, programs and tuning on disk. The cache is disposable: a missing or damaged entry is built again.

Entries hold code, so one is used only if no other user could have written it, and its digest matches its content.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import platformdirs

from fusewright.ir.errors import ArgumentError
from fusewright.system.files import replacing

_DIGEST_BYTES = 32
#: The name of an entry, or of the draft that is written first. Other files in the folder are never touched.
_NAME = re.compile(r"[0-9a-f]{40}\.(?:cubin|so|choice|plan|program|probe)(\.\w+\.draft)?")
_DEFAULT_LIMIT = "1GB"
#: Trimming goes down to 0.8 of the limit, and happens about each time that 1/64 of the limit has been written.
_TRIMMED, _TRIMS_A_LIMIT = 0.8, 64
#: An entry's time of use is updated at most once an hour, and a draft that is an hour old is abandoned.
_HOUR = 3600
#: Other places that may have an entry. Each takes its `portable_name`, and gives its content or None.
sources: list[Callable[[str], bytes | None]] = []
#: Each is told of every entry that is used: its `portable_name`, and a function that reads it from the disk again.
listeners: list[Callable[[str, Callable[[], bytes | None]], None]] = []


class Entry(NamedTuple):
    used: float
    size: int
    path: Path
    is_draft: bool


def directory() -> Path:
    return Path(os.environ.get("FUSEWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("fusewright")).expanduser()


def parse_size(text: str, what: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if found is None:
        raise ArgumentError(f"{what} is {text!r}, which is no size. Write it as in 500MB or 2GB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def limit() -> int:
    return parse_size(os.environ.get("FUSEWRIGHT_CACHE_SIZE") or _DEFAULT_LIMIT, "FUSEWRIGHT_CACHE_SIZE")


def entries() -> list[Entry]:
    """This user's cache files, the most recently used first."""
    found = []
    with contextlib.suppress(OSError):
        for path in directory().iterdir():
            with contextlib.suppress(OSError):  # another process may be trimming
                if (name := _NAME.fullmatch(path.name)) and (status := path.lstat()).st_uid == os.geteuid():
                    found.append(Entry(status.st_mtime, status.st_size, path, bool(name[1])))
    return sorted(found, reverse=True)


def trim(size: int) -> list[Entry]:
    """Removes the least recently used entries until the rest fit in `size` bytes. Returns what was removed."""
    removed, total = [], 0
    for entry in entries():
        total += 0 if entry.is_draft else entry.size
        if not size or (entry.used < time.time() - _HOUR if entry.is_draft else total > size):
            with contextlib.suppress(OSError):
                entry.path.unlink()
                removed.append(entry)
    return removed


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path, most: int) -> bytes | None:
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
            return None
        stored = file.read(min(status.st_size, most))
        if _digest(path, content := stored[:-_DIGEST_BYTES]) == stored[-_DIGEST_BYTES:]:
            if status.st_mtime < time.time() - _HOUR:
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
            return content
    return None


def _write(path: Path, content: bytes, most: int) -> None:
    digest = _digest(path, content)
    # Listing a full cache takes longer than a small build, so the digest picks at random which writes trim it.
    # That way, processes need no shared counter.
    if int.from_bytes(digest[:4]) * most < 2**32 * _TRIMS_A_LIMIT * (len(content) + _DIGEST_BYTES):
        trim(max(1, int(most * _TRIMMED) - len(content)))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path, 0o600) as file:
        file.write(content + digest)


def portable_name(recipe: str, suffix: str) -> str:
    """A name for an entry that is the same for all users."""
    return f"{hashlib.sha256(recipe.encode()).hexdigest()[:40]}.{suffix}"


def _path(name: str) -> Path:
    return directory() / portable_name(f"{os.geteuid()}\n{name}", name.partition(".")[2])


def _announce(name: str, path: Path, most: int) -> None:
    for listen in tuple(listeners):
        listen(name, functools.partial(_read, path, most))


def store(recipe: str, suffix: str, content: bytes) -> None:
    """`recipe` is the key, and must hold everything that the content depends on."""
    name, most = portable_name(recipe, suffix), limit()
    if len(content) + _DIGEST_BYTES <= most:
        with contextlib.suppress(OSError):  # a full or read-only disk only costs time
            _write(_path(name), content, most)
            _announce(name, _path(name), most)


def find(recipe: str, suffix: str) -> bytes | None:
    name, most = portable_name(recipe, suffix), limit()
    path = _path(name)
    if (content := _read(path, most)) is not None:
        _announce(name, path, most)
        return content
    for source in sources:
        if (content := source(name)) is not None:
            store(recipe, suffix, content)
            break
    return content


def fetch(recipe: str, suffix: str, build: Callable[[], bytes]) -> bytes:
    """The cached result of `build`."""
    if (content := find(recipe, suffix)) is None:
        content = build()
        store(recipe, suffix, content)
    return content
