import collections
import gc
import logging
import os
import tempfile
from dataclasses import replace

# Set before fusewright is imported. It runs the IR verifiers after each pass, in the tests' subprocesses too.
os.environ["FUSEWRIGHT_VERIFY"] = "1"

import pytest
import torch

from fusewright.backends.cuda import driver, nvrtc
from fusewright.backends.cuda.targets import cuda_target
from fusewright.backends.emulator.codegen import MADE_UP_GPU
from fusewright.backends.interface import backend
from fusewright.runtime import memory
from fusewright.runtime.adapters import device as device_adapter
from fusewright.runtime.adapters import numpy as numpy_adapter
from fusewright.runtime.adapters import torch as torch_adapter
from fusewright.torch import metadata
from fusewright.torch.runtime.region import Region
from tests.front_support import compiled_if_thorough  # noqa: F401 (a fixture)
from tests.support import HAS_GPU
from tests.torch.support import POISONED

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Loading PyTorch's op database does this too, and no test may depend on whether it runs before that or after.
torch.backends.disable_global_flags()


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, default=40, help="how many programs each fuzzer tries")
    parser.addoption("--fuzz-seed", type=int, default=0, help="the fuzzers' seed")
    parser.addoption("--thorough", action="store_true", help="take every case with no GPU too, not a sample")
    parser.addoption("--pretrained", action="store_true", help="test the published models, which are downloaded")


def pytest_configure(config):
    if config.getoption("thorough"):
        os.environ["TESTS_ARE_THOROUGH"] = "1"
    if "FUSEWRIGHT_CACHE_DIR" not in os.environ:  # workers inherit it
        folder = tempfile.TemporaryDirectory(prefix="fusewright-tests-")
        os.environ["FUSEWRIGHT_CACHE_DIR"] = folder.name
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder.name, "torch")  # AOTAutograd's entries go there
        config.add_cleanup(folder.cleanup)


def is_shared_out(item, turn):
    """The CPU and the emulator take the cases of a `shared` test in turn."""
    is_cpu = item.get_closest_marker("shared") and item.callspec.params["device"] == "cpu"
    # The quotient keeps either from always having one value of the last parameter.
    return item.get_closest_marker("shared") and (turn + turn // 4) % 2 == is_cpu


def sample(items, seed):
    """What runs with no GPU, unless the run is thorough."""
    turns = collections.Counter()
    for item in items:
        device = getattr(item, "callspec", None) and item.callspec.params.get("device")
        turns[item.function, device] += 1
        if is_shared_out(item, turns[item.function, device]):
            continue
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("gpu"):
            (every,), turn = marker.args, turns[item.function]
            turns[item.function] += 1
            if not every or (turn + turn // every + seed) % every:
                continue
        yield item


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough") and not HAS_GPU:
        items[:] = sample(items, config.getoption("fuzz_seed"))
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the frameworks imported


@pytest.fixture(
    params=["cpu", "emulator", *([pytest.param("cuda", marks=pytest.mark.gpu)] if HAS_GPU else [])], scope="session"
)
def device(request):
    return request.param


@pytest.fixture(scope="session", params=["cpu", *([pytest.param("cuda", marks=pytest.mark.gpu)] if HAS_GPU else [])])
def hardware(request):
    """The devices that frameworks know."""
    return request.param


class Machine(str):
    """A device's name. The paths can divide a long list of cases by their `share`."""

    def __new__(cls, device, share):
        machine = super().__new__(cls, device)
        machine.share = share
        return machine


#: Each has so few SMs that a block has several tiles.
TARGETS = {
    "sm_90": cuda_target(90, 4),
    "sm_80": cuda_target(80, 4, 163 * 1024),
    "sm_120": cuda_target(120, 4, 99 * 1024),
    "made-up": MADE_UP_GPU,
}
PATHS = {"cpu": [], "emulator sm_90": [], "emulator sm_80": []}
PATHS |= {"emulator sm_120": [pytest.mark.sampled(8)], "emulator made-up": [pytest.mark.sampled(8)]}
PATHS |= {f"cuda {name}": [pytest.mark.gpu] for name in ("sm_90", "sm_80", "sm_120") if HAS_GPU}


@pytest.fixture(params=[pytest.param(path, marks=marks) for path, marks in PATHS.items()])
def machine(request, monkeypatch):
    """A device, with the templates on one target's path. A real GPU compiles that path for its own architecture."""
    device, _, name = request.param.partition(" ")
    if device == "emulator":
        monkeypatch.setattr(backend("emulator"), "emulated", TARGETS[name])
    elif device == "cuda":
        own, target = driver.target(0), TARGETS[name]
        if (target.has_async_mma and not own.has_async_mma) or (target.has_tma and not own.has_tma):
            pytest.skip(f"this GPU lacks what {name} has")
        if name == "sm_80":  # from its PTX, as a later GPU would run it
            monkeypatch.setattr(nvrtc, "build", lambda code: nvrtc.compile_source(code).ptx.encode())
            target = replace(target, shared_bytes=99 * 1024)
        monkeypatch.setattr(driver, "target", lambda _: target if name == "sm_80" else replace(target, arch=own.arch))
    return Machine(device, list(PATHS).index(request.param))


@pytest.fixture
def thorough(request):
    return request.config.getoption("thorough")


@pytest.fixture
def fresh_torch(monkeypatch):
    """Nothing is compiled yet, our new tensors start as poison, and nothing may fall back to eager with a warning."""
    torch.compiler.reset()
    torch.manual_seed(0)
    warnings = []
    monkeypatch.setattr(torch_adapter, "_ALLOCATORS", POISONED)
    monkeypatch.setattr(logging.getLogger("fusewright"), "warning", lambda *message: warnings.append(message))
    with torch.compiler.config.patch(cache_key_tag=os.urandom(8).hex()):  # no other test's graph is a hit
        yield warnings
    assert not warnings


@pytest.fixture
def emulated_torch(monkeypatch, fresh_torch):
    """Under torch.compile, tensors on the CPU count as the emulator's, so they get a GPU's plans."""
    for module in (torch_adapter, metadata):
        monkeypatch.setattr(module, "Device", lambda *_: memory.EMULATOR)
    adapter, caller = torch_adapter.Torch, torch_adapter.Torch.caller
    monkeypatch.setattr(adapter, "layout", staticmethod(adapter.layout.__wrapped__))
    monkeypatch.setattr(adapter, "caller", lambda self, _, like: caller(self, memory.HOST, like))
    monkeypatch.setattr(Region, "_alive", {})
    yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def tf32_stays_off():
    """torchao's `quantize_` turns TF32 on for the whole process."""
    yield
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        torch.set_float32_matmul_precision("highest")


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    """New arrays start as 0xFF bytes, which is NaN in every float format, so an unwritten element shows."""
    host_empty, device_init = numpy_adapter.empty, device_adapter.DeviceArray.__init__

    def empty(shape, strides, dtype, **options):
        array, pointer = host_empty(shape, strides, dtype, **options)
        memory.poison(pointer, shape, dtype, memory.HOST)
        return array, pointer

    def init(self, shape, strides, dtype, device):
        device_init(self, shape, strides, dtype, device)
        memory.poison(self.pointer, shape, dtype, device)

    monkeypatch.setattr(numpy_adapter, "empty", empty)
    monkeypatch.setattr(device_adapter.DeviceArray, "__init__", init)
