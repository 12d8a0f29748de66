"""Finding and loading NVRTC. The bindings would load only their own major version, which the driver may not run."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fusewright.backends.cuda import toolkit
from fusewright.backends.cuda.toolkit import Version
from fusewright.ir.errors import ToolchainError

#: Where NVIDIA's wheels put each major version.
_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}


class Nvrtc(NamedTuple):
    path: Path
    version: Version
    size: int  # of the file, which tells the updates of one version apart


@functools.cache
def load(found: Nvrtc) -> ctypes.CDLL:
    try:
        for builtins in found.path.parent.glob(f"libnvrtc-builtins.so.{found.version}"):
            ctypes.CDLL(str(builtins))  # NVRTC 13.0 asks for it by name, and does not look in its own folder
        return ctypes.CDLL(str(found.path))
    except OSError as error:
        raise ToolchainError(f"cannot load NVRTC: {error}. {toolkit.how_to_install()}") from error


def _by_loading(name: str) -> Nvrtc | None:
    with contextlib.suppress(OSError, AttributeError):
        get_version, major, minor = ctypes.CDLL(name).nvrtcVersion, ctypes.c_int(), ctypes.c_int()
        get_version(ctypes.byref(major), ctypes.byref(minor))
        info = (ctypes.c_char_p * 4)()  # a Dl_info, whose first field is the library's file
        ctypes.CDLL("libdl.so.2").dladdr(get_version, info)
        path = Path(os.fsdecode(info[0] or name))
        return Nvrtc(path.absolute(), Version(major.value, minor.value), path.stat().st_size)
    return None


def _in_folder(folder: Path, major: int) -> Nvrtc | None:
    """NVRTC in a folder. Its builtins' file name gives the version, so with a warm cache it is never loaded."""
    path = folder.absolute() / f"libnvrtc.so.{major}"
    if not os.path.isfile(path):
        return None
    minors = {builtins.name.split(".")[3] for builtins in folder.glob(f"libnvrtc-builtins.so.{major}.*")}
    if len(minors) == 1 and (minor := minors.pop()).isdigit():
        return Nvrtc(path, Version(major, int(minor)), path.stat().st_size)
    return _by_loading(str(path))


def _candidates(major: int) -> Iterator[Nvrtc | None]:
    """Looks in wheels, in a conda environment, on the system loader's path, and in a CUDA toolkit."""
    for entry in sys.path:
        yield _in_folder(Path(entry, _WHEEL_FOLDERS[major]), major)
    for prefix in filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX"))):
        yield _in_folder(Path(prefix, "lib"), major)
    yield _by_loading(f"libnvrtc.so.{major}")
    for home in filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")):
        yield _in_folder(Path(home, "lib64"), major)
        yield _in_folder(Path(home, "lib"), major)


@functools.cache
def chosen() -> Nvrtc:
    """$FUSEWRIGHT_NVRTC, or else the latest major version that the driver runs, or else any, to build for saving."""
    if name := os.environ.get("FUSEWRIGHT_NVRTC"):
        named = _by_loading(name)
        if named is None or named.version < toolkit.OLDEST:
            raise ToolchainError(
                f"FUSEWRIGHT_NVRTC is {name!r}, which does not load as NVRTC {toolkit.OLDEST} or later. "
                "Set it to the path of a libnvrtc.so, or unset it."
            )
        return named
    for major in sorted(_WHEEL_FOLDERS, key=lambda major: (not toolkit.driver_runs(Version(major, 0)), -major)):
        for found in _candidates(major):
            if found and found.version >= toolkit.OLDEST:
                return found
    raise ToolchainError(f"NVRTC {toolkit.OLDEST} or later was not found. {toolkit.how_to_install()}")
