"""What fuses, what a plan says of itself, and what the generated code looks like."""

import re
import shutil
import subprocess
import sysconfig

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cuda import nvrtc
from tests.support import (
    HAS_NVRTC,
    assert_same,
    bfloat16,
    call,
    check,
    compile_for_cuda,
    cuda_plan,
    integers,
    name_of,
    normal,
    plan,
)

DISASSEMBLER = shutil.which("nvdisasm", path=f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin") or shutil.which(
    "nvdisasm"
)


def add_and_norm(x, y, w):
    x += y
    return fw.rms_norm(x, w)


def adam(x, y, w):
    x *= 0.9
    x += y * 0.1
    y -= x / (fw.sqrt(x * x + w * w) + 1e-8)


def regrouped(x, y, w):
    return fw.reshape(fw.softmax(fw.reshape(x * y, (-1, x.shape[-1]))), x.shape) * w


ONE_KERNEL = {
    "masked_norm": lambda x, y, w: fw.layer_norm(x * y, w, w),
    "statistics_too": lambda x, y, w: (fw.layer_norm(x * y, w), fw.mean(x * y, axis=-1), fw.var(x * y, axis=-1)),
    "softmax": lambda x, y, w: fw.softmax(fw.where(y > -1, x * 0.125, -fw.inf)),
    "pointwise": lambda x, y, w: (fw.silu(x) * y, fw.gelu(x + w)),
    "divide_by_row_sum": lambda x, y, w: y / fw.sum(abs(x), axis=-1, keepdims=True),
    "column_sums": lambda x, y, w: (fw.sum(x * y, axis=(0, 1)) * w, fw.sum(x, axis=(0, 1))),
    "halves": lambda x, y, w: fw.concat([-x[..., 512:], x[..., :512]], axis=-1) * w + y,
    "add_and_norm": add_and_norm,
    "adam": adam,
    "regrouped": regrouped,
}


def operands(dtype):
    return normal(6, 10, 1024, dtype=dtype), normal(6, 10, 1024, dtype=dtype, seed=1), normal(1024, dtype=dtype)


@pytest.mark.parametrize("name", ONE_KERNEL)
@pytest.mark.sampled(3)
def test_these_are_one_kernel(device, name):
    args = operands(bfloat16)
    assert len(plan(device, ONE_KERNEL[name], *args).kernels) == 1
    assert check(device, ONE_KERNEL[name], *args).error < 0.01


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
@pytest.mark.parametrize("dtype", [bfloat16, np.float32], ids=name_of)
@pytest.mark.parametrize("name", ONE_KERNEL)
@pytest.mark.sampled(3)
def test_cuda_kernels_move_16_bytes_at_a_time(name, dtype):
    kernels = compile_for_cuda(ONE_KERNEL[name], *operands(dtype))
    assert len(kernels) == 2
    for kernel in kernels:
        accesses = re.findall(r"\b(?:ld|st)\.global\S*", kernel.ptx)
        narrow = [access for access in accesses if not re.search(r"\.v4\.[buf]32|\.v2\.[buf]64", access)]
        assert len(narrow) == (2 if name == "statistics_too" else 0) < len(accesses)  # one number for each row
        assert " 0 bytes stack frame" in kernel.log


@pytest.mark.skipif(not HAS_NVRTC or not DISASSEMBLER, reason="needs NVRTC and nvdisasm")
@pytest.mark.parametrize("name", ONE_KERNEL)
@pytest.mark.sampled(3)
def test_a_kernel_that_has_pdl_touches_no_memory_before_its_wait(name, tmp_path):
    (kernel,) = cuda_plan(ONE_KERNEL[name], *operands(bfloat16)).kernels
    (binary := tmp_path / "kernel.cubin").write_bytes(nvrtc.build(kernel._code))
    listing = subprocess.run([DISASSEMBLER, "-c", binary], capture_output=True, text=True, check=True).stdout
    order = re.findall(r"\b(ACQBULK|SR_CLOCKLO|EXIT|LDG|LDGSTS|STG|LD|ST|ATOMG|REDG?)\b", listing)
    waits = ["ACQBULK", "SR_CLOCKLO", "EXIT"] * order.count("ACQBULK")
    assert kernel._code.waits and waits and order[: len(waits)] == waits and "LDG" in order


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
def test_a_ragged_array_keeps_wide_accesses_and_a_misaligned_one_does_without():
    x = normal(100_004)
    assert all("ld.global.nc.v4" in kernel.ptx for kernel in compile_for_cuda(fw.exp, x[:-1]))
    assert not any("ld.global.nc.v" in kernel.ptx for kernel in compile_for_cuda(fw.exp, x[1:]))


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
def test_scattered_rows_are_stored_16_bytes_at_a_time():
    def write(cache, at, rows):
        cache[at] = rows * 2

    args = normal(50, 256, dtype=bfloat16), integers(1, low=0, high=50), normal(1, 256, dtype=bfloat16)
    stores = re.findall(r"\bst\.global\S*", compile_for_cuda(write, *args)[-1].ptx)
    assert stores and all(".v4." in store for store in stores)


def test_a_kernel_that_joined_its_consumer_is_not_said_to_run_between():
    text = str(fw.jit(lambda x, w: fw.softmax(x @ w)).plan(np.ones((512, 64), "f"), np.ones((64, 32), "f")))
    assert "2 kernels" in text and "not fused into kernel 0: the matmul's epilogue works on one element" in text


def test_a_gather_fuses_with_the_norm_after_it(device):
    args = normal(50, 256), integers(4, 9, low=0, high=50), normal(256)
    function = fw.jit(lambda table, ids, w: fw.rms_norm(table[ids], w))
    assert len(plan(device, function, *args).kernels) == 1
    assert check(device, function, *args).error < 1e-6


def test_a_plan_says_what_it_fused_and_why_it_stopped(device):
    x = normal(100, 200)
    described = plan(device, lambda v: fw.sum(fw.softmax(v * 2)[::2], axis=1), x)
    first, second = described.kernels
    assert first.ops == ("multiply", "softmax") and second.ops[-1] == "sum"
    assert first.name in first.source
    assert re.search(
        r"2 kernels, .*kernel 0.*fuses multiply, softmax.*moves .*not fused into kernel 0: .*rows", str(described), re.S
    )
    assert plan(device, lambda a, b: a + b, x, x[0]).kernels[0].bytes_moved == 2 * x.nbytes + x[0].nbytes


def test_gpu_source_does_not_depend_on_the_row_count_or_on_small_changes_of_row_length():
    shapes = [(2048, 1600), (77, 1600), (5, 1608)]
    assert len({cuda_plan(fw.softmax, normal(*shape, dtype=bfloat16)).kernels[0].source for shape in shapes}) == 1


@pytest.mark.parametrize("name", ["masked_norm", "softmax", "adam", "column_sums"])
def test_check_notices_a_wrong_kernel(monkeypatch, name):
    from fusewright.ops.pointwise import PRIMITIVES

    for dtype in ("float32", "float64"):
        monkeypatch.setitem(PRIMITIVES["add"].spellings, ("cpu", dtype), "({0} + {1}) * 1.001f")
    with pytest.raises(fw.MismatchError, match="differs from the reference"):
        fw.check(ONE_KERNEL[name], *operands(np.float32))


def test_check_notices_one_wrong_bit_and_an_unwritten_element(monkeypatch):
    from fusewright.codegen.printer import Printer
    from fusewright.ops.pointwise import PRIMITIVES

    monkeypatch.setitem(PRIMITIVES["negative"].spellings, ("cpu", "float32"), "0.0f - {0}")
    with pytest.raises(fw.MismatchError, match="1 of 3 elements"):
        fw.check(lambda x: -x, np.float32([1, 0, 2]))
    monkeypatch.setattr(Printer, "assignment", lambda self, dest, value: f"if (v0 != 1) {self.place(dest)} = {value};")
    with pytest.raises(fw.MismatchError, match="it is nan"):
        fw.check(lambda x: x * 2, normal(4))  # so few lanes go straight to the result


@pytest.mark.parametrize("length", [2, 9, 8192, 50257, 2**21])
def test_a_gpus_automatic_sums_are_short_enough_for_float32(length):
    kernels = cuda_plan(fw.softmax, normal(3, length)).kernels
    assert kernels and not any("_running" in kernel.source for kernel in kernels)


def test_kernels_that_share_a_launch_may_be_the_last_to_read_one_temporary():
    def scaled(x, a, b):
        greatest = x.max()
        return a * greatest, b * greatest

    x, a, b = normal(300_000), normal(5000), normal(7000)
    assert "2-fold" in str(plan("emulator", scaled, x, a, b))
    for got, own in zip(call("emulator", scaled, x, a, b), (a, b), strict=True):
        assert_same(got, own * x.max())
