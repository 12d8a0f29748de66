"""Binaries, plans and tuned choices on disk. The cache is disposable: a missing or damaged entry is built again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def directory() -> Path:
    return Path(os.environ.get("FUSEWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("fusewright")).expanduser()


def entries() -> list[Path]:
    return [path for suffix in ("cubin", "so", "choice", "plan") for path in directory().glob(f"*.{suffix}")]


def fetch(recipe: str, suffix: str, build: Callable[[], bytes]) -> bytes:
    """The binary for `recipe`, which must hold everything that the binary depends on."""
    path = directory() / f"{hashlib.sha256(recipe.encode()).hexdigest()[:40]}.{suffix}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        binary = stored[:-_DIGEST_BYTES]
        if hashlib.sha256(binary).digest() == stored[-_DIGEST_BYTES:]:
            return binary
    binary = build()
    with contextlib.suppress(OSError):  # a full or read-only disk only costs time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(binary + hashlib.sha256(binary).digest())
            draft.replace(path)
    return binary
