"""Kernels follow a target's capabilities: on a made-up GPU of 64 lanes, and on each NVIDIA architecture."""

import numpy as np
import pytest
import scipy.special

import fusewright as fw
from fusewright.backends.cuda import nvrtc
from fusewright.backends.emulator.codegen import MADE_UP_GPU
from tests.schedule.test_patterns import CASES, arguments, assert_is_near_float64
from tests.support import HAS_NVRTC, bfloat16, call, cuda_plan, e4m3, e5m2, emulating, normal, plan
from tests.templates.attention_support import Case, assert_accurate
from tests.templates.matmul_support import assert_matmul, operand, wide


@pytest.fixture
def made_up():
    with emulating(MADE_UP_GPU):
        yield


@pytest.mark.usefixtures("made_up")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(5)
def test_scheduled_kernels_on_64_lanes(name):
    function = fw.jit(lambda *args: CASES[name].function(fw, *args))
    assert_is_near_float64("emulator", function, CASES[name])
    assert {x._code.target for x in plan("emulator", function, *arguments(CASES[name])).kernels} == {MADE_UP_GPU}


@pytest.mark.usefixtures("made_up")
@pytest.mark.parametrize("dtype", [bfloat16, np.int8, np.float32])
def test_a_matmul_on_64_lanes(dtype):
    a, b = operand(150, 272, dtype=dtype), operand(272, 72, dtype=dtype, seed=1)
    function = fw.jit(lambda a, b: fw.matmul(a, b))
    assert_matmul(call("emulator", function, a, b), a, b)
    (source,) = (x.source for x in plan("emulator", function, a, b).kernels if "matmul" in x._pattern)
    assert ("mma_64_lanes(" in source) == (dtype is not np.float32)


@pytest.mark.usefixtures("made_up")
def test_a_matmul_s_epilogue_on_64_lanes():
    a, b, bias = operand(70, 48, dtype=np.float16), operand(48, 96, dtype=np.float16), normal(96)
    function = fw.jit(lambda a, b, bias: fw.sigmoid(fw.matmul(a, b, dtype=fw.float32) + bias))
    got = call("emulator", function, a, b, bias)
    np.testing.assert_allclose(got, scipy.special.expit(wide(a) @ wide(b) + bias), atol=1e-5)
    assert len(plan("emulator", function, a, b, bias).kernels) == 1


@pytest.mark.usefixtures("made_up")
def test_attention_and_its_gradients_on_64_lanes():
    assert_accurate(Case(heads=(2, 1, 1), causal=True, kv_lengths=(131,), sizes=(32, 48)), "emulator")


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
@pytest.mark.parametrize(
    ("arch", "instruction", "has_tma"),
    [
        (80, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16", False),
        (89, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2", False),
        (90, ".f32.e4m3.e5m2", True),
        (100, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2", True),
        (120, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2", True),
    ],
)
def test_each_architecture_uses_its_float8_mma_and_tma(arch, instruction, has_tma):
    a, b = operand(256, 256, dtype=e4m3), operand(256, 256, dtype=e5m2).T
    q = normal(1, 2, 256, 64, dtype=bfloat16)
    plans = cuda_plan(lambda a, b: fw.matmul(a, b), a, b, arch=arch), cuda_plan(fw.attention, q, q + q, -q, arch=arch)
    matmul, attention = (nvrtc.compile_source(x.kernels[-1]._code) for x in plans)
    assert instruction in matmul.ptx and not matmul.spills and not attention.spills
    assert ["cp.async.bulk.tensor" in x.ptx for x in (matmul, attention)] == [has_tma] * 2
