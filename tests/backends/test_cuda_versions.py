"""CUDA 12.4 and later: which NVRTC is used, and what a driver that is older than the packages gets."""

import os
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import fusewright as fw
from fusewright.backends.cpu import compiler
from fusewright.backends.cuda import libnvrtc, nvrtc, toolkit
from fusewright.backends.cuda.toolkit import Version
from fusewright.system import cache
from tests.support import HAS_NVRTC, cuda_plan, integers, normal, output_of

pytestmark = pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")

HERE = Path(__file__).parents[1]
EXTRAS = tomllib.loads((HERE.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.fixture
def driver_550(tmp_path):
    """The environment of a process whose driver is for CUDA 12.4."""
    binary = compiler.compile_library(
        (HERE / "data/old_driver.cpp").read_text(), "-DVERSION=12040", "-Wl,-soname,libcuda.so.1"
    )
    (tmp_path / "libcuda.so.1").write_bytes(binary)
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))}


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """Makes these NVRTCs the only ones installed. They are empty files, which choosing must not load."""

    def install(*versions):
        for version in versions:
            major = version.split(".")[0]
            folder = tmp_path / {"12": "nvidia/cuda_nvrtc/lib", "13": "nvidia/cu13/lib"}[major]
            folder.mkdir(parents=True)
            (folder / f"libnvrtc.so.{major}").touch()
            (folder / f"libnvrtc-builtins.so.{version}").touch()
        in_folder = libnvrtc._in_folder
        monkeypatch.setattr(libnvrtc, "_in_folder", lambda at, n: in_folder(at, n) if tmp_path in at.parents else None)
        monkeypatch.setattr(libnvrtc, "_by_loading", lambda _: None)
        monkeypatch.setattr(libnvrtc, "chosen", libnvrtc.chosen.__wrapped__)
        monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
        monkeypatch.delenv("FUSEWRIGHT_NVRTC", raising=False)

    return install


@pytest.mark.parametrize(
    ("driver", "installed", "chosen"),
    [
        (Version(12, 4), ("12.8", "13.0"), "12.8"),
        (Version(13, 0), ("12.8", "13.2"), "13.2"),
        (Version(13, 0), ("12.4",), "12.4"),
        (None, ("12.6", "13.0"), "13.0"),
    ],
)
def test_the_latest_nvrtc_that_the_driver_runs_is_chosen(driver, installed, chosen, wheels, monkeypatch):
    wheels(*installed)
    monkeypatch.setattr(toolkit, "driver_version", lambda: driver)
    assert str(libnvrtc.chosen().version) == chosen and nvrtc.is_usable()


@pytest.mark.parametrize(
    ("installed", "words"), [(("13.0",), "driver 580"), (("12.1",), "not found"), ((), "not found")]
)
def test_a_mismatch_names_the_way_out(installed, words, wheels, monkeypatch):
    wheels(*installed)
    monkeypatch.setattr(toolkit, "driver_version", lambda: Version(12, 4))
    assert not nvrtc.is_usable()
    with pytest.raises(fw.ToolchainError, match=f'{words}.*"cuda12" extra') as refusal:
        nvrtc.require_usable()
    assert all(f'"{requirement}"' in str(refusal.value) for requirement in EXTRAS["cuda12"])


def test_each_nvrtc_has_cache_entries_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    code, real = cuda_plan(lambda x: x * 3, integers(9)).kernels[0]._code, libnvrtc.chosen()
    assert toolkit.built_with(nvrtc.build(code)) == real.version
    monkeypatch.setattr(nvrtc, "compile_source", lambda _: nvrtc.Compiled(b"of another NVRTC", "", ""))
    assert toolkit.built_with(nvrtc.build(code)) == real.version
    for other in (real._replace(version=Version(real.version.major, 99)), real._replace(size=1)):
        monkeypatch.setattr(libnvrtc, "chosen", lambda other=other: other)
        assert nvrtc.build(code) == b"of another NVRTC"
    assert sum(entry.path.suffix == ".cubin" for entry in cache.entries()) == 3


def test_a_saved_kernel_of_a_later_cuda_is_built_again(monkeypatch):
    code = cuda_plan(lambda x: x * 3, integers(9)).kernels[0]._code
    own, major = nvrtc.build(code), libnvrtc.chosen().version.major
    later = b"\x7fELF\2\1\1\x41\x08 Cuda compilation tools, release %d.0" % (major + 1)
    monkeypatch.setattr(toolkit, "driver_version", lambda: Version(major, 0))
    assert nvrtc.for_this_driver(code, later) == own
    monkeypatch.setattr(toolkit, "driver_version", lambda: Version(major + 1, 0))
    assert nvrtc.for_this_driver(code, later) == later and nvrtc.for_this_driver(code, own) == own


def test_a_gpu_that_nvrtc_does_not_know_is_refused():
    with pytest.raises(fw.ToolchainError, match="too old to compile for sm_990"):
        nvrtc.build(cuda_plan(lambda x: x * 3, integers(9), arch=990).kernels[0]._code)


EVERY_CALL = """
import numpy as np
from fusewright.runtime import memory, stopwatch
from fusewright.runtime.adapters.device import upload
device = memory.find_device("cuda")
cuda, gpu, array = device.backend, device.gpu, upload(np.arange(5), device)
print(cuda.device_name(0), device.target, memory.download(array.pointer, array.layout), cuda.device_of(array.pointer))
print(gpu.is_capturing(0), len(cuda.tensor_map(0, 256, (2, (64, 64), (1, 64), (64, 64), False))), gpu.has_nodes(1))
with gpu.scratch(8, 0) as address, gpu.capture(1) as stream:
    cuda.clear(0, address, 8, stream)
gpu.keep_alive(None, 0), gpu.keep_alive(None, 0)
gpu.wait_for(1, 2)
gpu.free(gpu.allocate(8))
print(stopwatch.microseconds(stopwatch.Replay(int, int, device, 0)))
"""


def test_the_runtime_asks_driver_550_for_nothing_that_it_lacks(driver_550):
    """CUDA 13's bindings take some calls to mean their later forms."""
    lines = output_of("-c", EVERY_CALL, **driver_550).splitlines()
    assert lines == ["Stand-in cuda sm_90 [0 1 2 3 4] 0", "False 128 True", "250.0"]


MANAGED = """
import ctypes, numpy as np, fusewright as fw
from tests.runtime.dlpack_support import Array, Library
from fusewright.backends.cuda import nvrtc
nvrtc.build = lambda code: bytes(64)  # the stand-in runs nothing
class OnItsOwnStream(Library):
    def from_dlpack(self, array):
        array.__dlpack__(stream=77, max_version=(1, 0))
x = Array(np.ones(64, np.float32), OnItsOwnStream(device_type=13))
print(fw.jit(fw.exp).plan(x)._target, fw.exp(x).inner.shape)
print(ctypes.c_size_t.in_dll(ctypes.CDLL("libcuda.so.1"), "last_waiting_stream").value)
"""


def test_managed_memory_is_a_gpu_s_and_its_library_s_stream_waits_for_our_kernels(driver_550):
    assert output_of("-c", MANAGED, **driver_550).splitlines() == ["cuda sm_90 (64,)", "77"]


LAUNCHES = """
import numpy as np, fusewright as fw
from fusewright.runtime import memory
from fusewright.runtime.adapters.device import upload
x = upload(np.ones((256, 256), np.float16), memory.find_device("cuda"))
for function in (fw.jit(lambda x: x @ x), fw.load("plan")):
    try:
        function(x)
        print("launched")
    except fw.ToolchainError as error:
        print(error)
"""


def test_driver_550_gets_only_cuda_12_s_kernels(driver_550, tmp_path):
    fw.jit(lambda x: x @ x).plan(normal(256, 256, dtype="float16")).save(tmp_path / "plan", target="sm_90")
    fresh, saved = output_of("-c", LAUNCHES, cwd=tmp_path, **driver_550).splitlines()
    doctor = output_of("-m", "fusewright", "doctor", COLUMNS="999", **driver_550)
    assert "driver for CUDA 12.4" in doctor
    if " 12." in next(line for line in doctor.splitlines() if "NVRTC" in line)[:22]:
        assert fresh == saved == "launched"
    else:
        assert all('Install fusewright\'s "cuda12" extra' in text for text in (fresh, saved, doctor))


@pytest.mark.parametrize(
    ("extra", "pins"),
    [
        ("cuda", {"cuda-bindings": "13.0.3", "nvidia-cuda-nvrtc": "13.0.88"}),
        ("cuda", {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.8.93"}),
        ("cuda12", {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.6.85"}),
    ],
    ids=["cu130", "cu128", "cu126"],
)
def test_the_extras_admit_what_each_pytorch_requires(extra, pins):
    needed = [Requirement(text) for text in EXTRAS[extra]]
    assert all(pins[one.name] in one.specifier for one in needed if one.name in pins)
    assert dict(toolkit._EXTRAS.values())[extra] == " ".join(f'"{text}"' for text in EXTRAS[extra])
