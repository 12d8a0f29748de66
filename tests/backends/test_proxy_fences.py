"""A fence lies wherever shared memory passes from the generic proxy to the async proxy."""

import dataclasses
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cuda import nvrtc
from fusewright.backends.cuda.targets import cuda_target
from fusewright.kernel.builder import Builder
from fusewright.kernel.intrinsics import PROXY_FENCE
from tests.support import HAS_NVRTC, bfloat16, call, cuda_plan, emulating
from tests.templates.attention_support import Case, assert_accurate
from tests.templates.matmul_support import assert_matmul, operand


@dataclasses.dataclass(frozen=True)
class Matmul:
    """K is long enough to wrap around the deepest pipeline, which has 16 stages."""

    dtype: type
    padding: int = 0  # elements after each row of the left operand; TMA needs rows of whole 16 bytes
    rectified: bool = False  # whether threads compute the left operand

    @property
    def arguments(self):
        terms = 17 * 128 // np.dtype(self.dtype).itemsize
        a, b = operand(40, terms, dtype=self.dtype), operand(terms, 48, dtype=self.dtype, seed=1)
        return np.pad(a, ((0, 0), (0, self.padding)))[:, :terms], b

    def function(self, a, b):
        return (fw.relu(a) if self.rectified else a) @ b

    def run(self, device):
        a, b = self.arguments
        got = call(device, lambda a, b: self.function(a, b), a, b)
        assert_matmul(got, np.maximum(a, 0) if self.rectified else a, b)


def attention(**options):
    return Case(**{"queries": 70, "keys": 700, "backward": False} | options)


TMA, WGMMA = "TMA write .* after thread", "wgmma read .* after a cp.async"
#: A program; the function that builds a fence which it needs; and what the emulator says without that fence.
HAND_OVERS = {
    "float32 matmul": (Matmul(np.float32), "release", TMA),
    "float64 matmul": (Matmul(np.float64), "release", TMA),
    "an operand by cp.async": (Matmul(bfloat16, padding=4), "_main_loop", WGMMA),
    "an operand by stores": (Matmul(bfloat16, rectified=True), "load", "wgmma read .* after thread"),
    "float32 attention": (attention(dtype=np.float32, keys=170), "release", TMA),
    "a staged bias": (attention(bias=(2, 3), keys=704), "release", TMA),
    "a sequence that ends inside a tile": (attention(keys=100, kv_lengths=(70,)), "_wait_for_v", WGMMA),
    "dS for dQ": (attention(keys=70, backward=True), "_share_ds", "wgmma read .* after thread"),
    "a term of dQ": (attention(keys=140, backward=True), "release", TMA),
    "grouped heads in decoding": (attention(heads=(32, 1, 1), queries=1, keys=64), "_wait_for_operands", WGMMA),
}


@pytest.fixture
def hopper():
    """One SM, so that no kernel splits its loop, and every stage is used again."""
    with emulating(cuda_target(90, 1)):
        yield


def template_of(program, arch=90):
    plan = cuda_plan(lambda *args: program.function(*args), *program.arguments, arch=arch)
    return next(kernel._code for kernel in plan.kernels if "mbarrier" in kernel._code.source)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", HAND_OVERS)
def test_each_missing_fence_is_caught(name, monkeypatch):
    program, place, complaint = HAND_OVERS[name]
    assert_accurate(program, "emulator") if isinstance(program, Case) else program.run("emulator")
    build_call = Builder.call

    def without_fence(kb, intrinsic, *operands):
        if intrinsic is not PROXY_FENCE or inspect.currentframe().f_back.f_code.co_name != place:
            build_call(kb, intrinsic, *operands)

    monkeypatch.setattr(Builder, "call", without_fence)
    with pytest.raises(fw.MismatchError, match=f"{complaint}.* no fence.proxy.async between"):
        program.run("emulator")


def test_that_takes_out_every_fence():
    sources = (path.read_text() for path in Path(fw.__file__).parent.rglob("*.py"))
    functions = (text for source in sources for text in source.split("def ")[1:])
    places = sorted(text.partition("(")[0] for text in functions for _ in range(text.count(".PROXY_FENCE)")))
    assert places == sorted({place for _, place, _ in HAND_OVERS.values()})


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
@pytest.mark.parametrize(
    ("program", "is_fenced"),
    [(Matmul(bfloat16), False), (attention(causal=True), False), (Matmul(np.float64), True)],
    ids=["bfloat16 matmul", "bfloat16 attention", "float64 matmul"],
)
def test_tma_hands_over_to_wgmma_with_no_fence(program, is_fenced):
    ptx = nvrtc.compile_source(template_of(program)).ptx
    assert "cp.async.bulk.tensor" in ptx
    assert bool(re.search(r"fence\.proxy\.async", ptx)) == is_fenced
