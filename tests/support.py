"""Runs functions of NumPy arrays on any device, and plans them for a GPU that need not be there."""

import functools
import os
import re
import subprocess
import sys
import zlib
from unittest import mock

import ml_dtypes
import numpy as np

import fusewright as fw
from fusewright.api.trees import map_leaves
from fusewright.backends.cuda import driver, nvrtc
from fusewright.backends.cuda.targets import cuda_target
from fusewright.backends.interface import backend, default_backend
from fusewright.ir.dtypes import as_dtype
from fusewright.runtime import memory
from fusewright.runtime.adapters import KNOWN
from fusewright.runtime.adapters.base import alignment
from fusewright.runtime.adapters.device import DeviceArray
from fusewright.runtime.adapters.emulated import Emulated
from fusewright.runtime.adapters.numpy import NUMPY, NumPy

HAS_GPU = default_backend() == "cuda"
HAS_NVRTC = sys.platform == "linux"
GPU = memory.Device("cuda")

bfloat16, e4m3, e5m2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [e4m3, e5m2, np.float16, bfloat16, np.float32, np.float64]


def normal(*shape, dtype=np.float32, seed=0, mean=0.0, scale=1.0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(mean, scale, shape)).astype(dtype)


def integers(*shape, dtype=np.int64, seed=0, low=-9, high=10):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(dtype)


def name_of(dtype):
    return np.dtype(dtype).name


def to_device(x, device):
    """The same strides and alignment on the device, in an allocation that ends where the array does."""
    if device == "cpu" or not isinstance(x, np.ndarray):
        return x
    if device == "emulator":
        return Emulated(x)
    key, pointer, _, _held = NUMPY.borrow(x)
    layout = NUMPY.layout(key)
    first, end = layout.span
    lead = (pointer + first) % 16
    twin = DeviceArray((lead + end - first,), (1,), as_dtype("uint8"), GPU)
    memory.copy(twin.pointer + lead, pointer + first, end - first, GPU)
    twin.pointer += lead - first
    twin.layout = layout._replace(device=GPU, alignment=alignment(twin.pointer, layout.dtype, GPU))
    return twin


def to_host(x):
    if isinstance(x, Emulated):
        return x.array
    return memory.download(x.pointer, x.layout) if isinstance(x, DeviceArray) else x


class Pretend(np.ndarray):
    """A NumPy array that claims to be on a GPU."""


class PretendAdapter(NumPy):
    def borrow(self, array):
        key, pointer, *rest = super().borrow(array)
        return (*key, pointer % 16), pointer, *rest

    def layout(self, key):
        layout = super().layout(key[:-1])
        return layout._replace(device=GPU, alignment=alignment(key[-1], layout.dtype, GPU))


KNOWN[Pretend] = PretendAdapter()


def fuzz_seeds(request, count):
    first = request.config.getoption("fuzz_seed") * 100_000
    return range(first, first + count)


def compiled(function):
    return function if isinstance(function, fw.Function) else fw.jit(function)


def emulating(target):
    """A context in which the emulator is this GPU. Functions that were compiled before it keep their plans."""
    return mock.patch.object(backend("emulator"), "emulated", target)


def cuda_plan(function, *args, arch=90):
    args = map_leaves(lambda x: x.view(Pretend) if isinstance(x, np.ndarray) else x, args)
    with mock.patch.object(driver, "target", lambda _: cuda_target(arch)):
        return fw.jit(compiled(function).__wrapped__).plan(*args)


@functools.cache
def _without_spills(code):
    result = nvrtc.compile_source(code)
    assert set(re.findall(r"(\d+) bytes spill", result.log)) == {"0"}, f"{result.log}\n{code.source}"
    return result


def compile_for_cuda(function, *args, both=True):
    """Every kernel for sm_80 and sm_90, or for the one that the test's name picks. None may spill."""
    picked = (80, 90)[zlib.crc32(os.environ.get("PYTEST_CURRENT_TEST", "").encode()) % 2]
    plans = (cuda_plan(function, *args, arch=arch) for arch in ((80, 90) if both else [picked]))
    return [_without_spills(kernel._code) for plan in plans for kernel in plan.kernels]


def fusion_of(function, *shapes, dtype=np.float32):
    fusion = fw.Fusion()
    results = function(*(fusion.input(shape, dtype) for shape in shapes))
    for result in results if isinstance(results, tuple) else [results] * (results is not None):
        fusion.output(result)
    return fusion


def _also_compiles(device):
    """For one test in three, unless the run is thorough."""
    is_picked = zlib.crc32(os.environ.get("PYTEST_CURRENT_TEST", "").encode()) % 3 == 0
    return device == "emulator" and HAS_NVRTC and not HAS_GPU and (is_picked or "TESTS_ARE_THOROUGH" in os.environ)


def run(device, function, *args):
    """As `call`. With no GPU, kernels that the emulator runs may still be compiled for one."""
    if _also_compiles(device):
        compile_for_cuda(function, *args, both=False)
    return call(device, function, *args)


def call(device, function, *args):
    """The results as NumPy arrays; writes reach `args`."""
    pairs = {}

    def move(x):
        return pairs.setdefault(id(x), (x, to_device(x, device)))[1]

    result = compiled(function)(*map_leaves(move, args))
    for original, twin in pairs.values():
        if isinstance(twin, DeviceArray) and original.flags.writeable:
            original[...] = to_host(twin)
    return map_leaves(to_host, result)


def check(device, function, *args):
    if _also_compiles(device):
        compile_for_cuda(function, *args, both=False)
    return fw.check(function, *(to_device(x, device) for x in args))


def plan(device, function, *args):
    return compiled(function).plan(*(to_device(x, device) for x in args))


def assert_same(got, want, signed_zeros=True, note=""):
    """Equal in dtype, shape and value. All NaNs count as one."""
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), note
    if as_dtype(got.dtype).kind == "f":
        got, want = got.astype(np.float64), want.astype(np.float64)
        if signed_zeros:
            np.testing.assert_array_equal(np.signbit(got)[want == 0], np.signbit(want)[want == 0], err_msg=note)
    np.testing.assert_array_equal(got, want, err_msg=note)


def assert_close(got, want, ulps, floor=0.0, note=""):
    """Within `ulps` times the dtype's epsilon, relative to the float64 value or to `floor` if that is greater."""
    assert got.shape == want.shape, note
    info = ml_dtypes.finfo(got.dtype)
    with np.errstate(all="ignore"):
        rounded, got = want.astype(got.dtype).astype(np.float64), got.astype(np.float64)
        allowed = ulps * (float(info.eps) * np.maximum(np.abs(want), floor) + float(info.smallest_subnormal))
        near = np.isfinite(want) & (np.abs(got - want) <= allowed)
    fine = (got == rounded) | (np.isnan(got) & np.isnan(want)) | near
    assert fine.all(), f"{note}: {(~fine).sum()} of {fine.size} differ; got {got[~fine][:4]}, want {want[~fine][:4]}"


def python(*args, cwd=None, **environment):
    """A process of its own, which can import the tests' helpers."""
    environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | environment
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=300)


def output_of(*args, **options):
    done = python(*args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def without(*modules):
    """Python that makes these modules look uninstalled."""
    return f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
