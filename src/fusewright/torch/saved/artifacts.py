"""Our cache's entries as artifacts of `torch.compiler.save_cache_artifacts` and `load_cache_artifacts`.

A process may load artifacts before it imports fusewright, and PyTorch rejects them all if it does not know the type of
one. So ours have AOTAutograd's type, for which PyTorch just writes a file, under keys that AOTAutograd never asks for.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, AOTAutogradCacheArtifact
from torch.compiler._cache import CacheArtifactManager

from fusewright.system import cache

_DIGEST_BYTES = 32


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _key(name: str) -> str:
    return f"fusewright-{name}"


@dataclass(frozen=True)
class _Artifact:
    """It reads its entry only if it is saved, so a process that saves none keeps no kernels in memory for that."""

    key: str
    read: Callable[[], bytes | None] = field(compare=False)
    type = staticmethod(AOTAutogradCacheArtifact.type)

    @property
    def content(self) -> bytes:
        found = self.read()
        return b"" if found is None else found + _digest(self.key, found)


def _record(name: str, read: Callable[[], bytes | None]) -> None:
    artifact = _Artifact(_key(name), read)
    if artifact not in CacheArtifactManager._seen_artifacts:
        CacheArtifactManager._seen_artifacts.add(artifact)
        CacheArtifactManager._new_cache_artifacts[artifact.type()].append(artifact)


def _loaded(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        for path in Path(AOTAutogradCache._get_tmp_dir_for_key(_key(name))).iterdir():
            stored = path.read_bytes()
            if _digest(_key(name), stored[:-_DIGEST_BYTES]) == stored[-_DIGEST_BYTES:]:
                return stored[:-_DIGEST_BYTES]
    return None


@functools.cache
def connect() -> None:
    """From now on, each entry that is used is an artifact, and each artifact that was loaded is an entry."""
    cache.listeners.append(_record)
    cache.sources.append(_loaded)
