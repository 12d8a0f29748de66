"""FUSEWRIGHT_CHECK=1, through each front end, with a kernel made wrong on purpose."""

import functools
import re

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright import cudnn, cutlass, reference
from fusewright.cudnn import instances
from fusewright.cutlass import _operation
from fusewright.ops.pointwise import PRIMITIVES
from fusewright.plan import cache as remembering
from fusewright.plan import checking
from fusewright.torch.runtime.region import Region
from tests.support import assert_same, call, integers, normal, python


@pytest.fixture(autouse=True)
def checks(monkeypatch, tmp_path):
    """Counts them."""
    made, bounds = [], reference.bounds
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(reference, "bounds", lambda *args: made.append(1) or bounds(*args))
    return made


@pytest.fixture
def no_shared_plans(monkeypatch, tmp_path):
    """One that outlived its test would be right or wrong for good."""
    monkeypatch.setattr(instances, "_translations", functools.cache(instances._translations.__wrapped__))
    monkeypatch.setattr(_operation, "_compiled", _operation._compiled.__wrapped__)
    monkeypatch.setattr(Region, "_alive", {})
    monkeypatch.setattr(remembering, "_package_digest", lambda: str(tmp_path))


def break_maximum(monkeypatch):
    for key in [key for key in PRIMITIVES["maximum"].spellings if key[1] == "float32"]:
        monkeypatch.setitem(PRIMITIVES["maximum"].spellings, key, "{0}")


def by_jit(x, out):
    fw.jit(lambda x, out: out.__setitem__(..., fw.maximum(x * 2, 0)))(x, out)


def by_schedule(x, out):
    fusion = fw.Fusion()
    given, result = (fusion.input((None, None), fw.float32) for _ in range(2))
    fusion.output(fw.maximum(given * 2, 0), into=result)
    fw.Schedule(fusion).compile(x.device.type)(x, out)


def by_torch(x, out):
    torch.compile(lambda x, out: out.copy_(torch.maximum(x * 2, torch.zeros_like(x))), backend="fusewright")(x, out)


def by_cudnn(x, out):
    kind, handle = cudnn.data_type.FLOAT, cudnn.create_handle(device=x.device.type)
    graph = cudnn.pygraph(io_data_type=kind, intermediate_data_type=kind, compute_data_type=kind, handle=handle)
    given, zero = graph.tensor_like(x), graph.tensor_like(x)
    result = graph.max(graph.add(given, given), zero).set_output(True)
    graph.build([cudnn.heur_mode.A])
    graph.execute({given: x, zero: torch.zeros_like(x), result: out}, 0)


def by_cutlass(x, out):
    plan = cutlass.op.Gemm(element=torch.float32, layout=cutlass.LayoutType.RowMajor)
    plan.activation = "relu"
    plan.run(x, 2 * torch.eye(x.shape[1], device=x.device), torch.zeros_like(x), out)


@pytest.mark.parametrize("front_end", [by_jit, by_schedule, by_torch, by_cudnn, by_cutlass])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_each_front_end(front_end, is_wrong, hardware, checks, monkeypatch, fresh_torch, no_shared_plans):
    x = torch.tensor(integers(24, 40, dtype=np.float32), device=hardware)
    out = torch.full_like(x, 7)
    if not is_wrong:
        front_end(x, out)
        assert checks and torch.equal(out, (x * 2).clamp(min=0))
        return
    break_maximum(monkeypatch)
    with pytest.raises(fw.MismatchError, match="differs from the reference") as mismatch:
        front_end(x, out)
    assert (out == 7).all()
    complaint, script = re.fullmatch(r"(.*) To reproduce it, run (.*)", str(mismatch.value)).groups()
    done = python(script, FUSEWRIGHT_CHECK="0")
    assert f"MismatchError: {complaint}" in done.stderr and "kernel 0" in done.stdout


def test_the_script_keeps_strides_numbers_and_the_device(device, monkeypatch):
    break_maximum(monkeypatch)
    function, x = fw.jit(lambda x, n: fw.sum(fw.maximum(x, n), axis=1)), normal(9, 83)[::-1, 1::2]
    for _ in range(2):  # a plan that failed is not trusted later
        with pytest.raises(fw.MismatchError) as mismatch:
            call(device, function, x, 0.5)
    complaint, script = str(mismatch.value).split(" To reproduce it, run ")
    assert complaint in python(script).stderr


def test_only_the_first_run_is_checked(device, checks):
    function = fw.jit(lambda x: x * 3)
    for rows in (500, 500, 600):
        assert_same(call(device, function, integers(rows, 8)), integers(rows, 8) * 3)
    assert len(checks) == 1


def test_a_bad_index_is_still_the_kernel_s_to_report(checks):
    function, x = fw.jit(fw.take), normal(9)
    with pytest.raises(fw.OutOfRangeError):
        function(x, np.array([1, 9]))
    assert_same(function(x, np.array([1, 8])), x[[1, 8]])
    assert len(checks) == 2


def test_what_is_too_large_for_the_reference_runs_with_a_warning(monkeypatch, checks):
    monkeypatch.setattr(checking, "MOST_CHECKED", 100)
    with pytest.warns(RuntimeWarning, match="did not check a plan: a value has 360 elements"):
        assert_same(fw.jit(lambda x: x * 3)(integers(9, 40)), integers(9, 40) * 3)
    assert not checks


@pytest.mark.gpu
def test_a_captured_run_leaves_the_check_to_the_next(checks):
    function, x, graph = fw.jit(lambda v: v * 3), torch.arange(99, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = function(x)
    graph.replay()
    assert not checks and torch.equal(y, x * 3) and torch.equal(function(x), y) and checks
