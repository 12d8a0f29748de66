"""How much the back end plans and compiles: for repeated layers, for new sizes, and in a second process."""

import gc
import os
import pty
import random
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright as fw
from fusewright.api import function, specializations
from fusewright.runtime import building
from fusewright.runtime.memory import HOST
from fusewright.system import progress
from fusewright.torch.runtime.region import Region
from tests.support import to_device, to_host
from tests.torch.support import assert_alike, compiled, observe, trained

pytestmark = pytest.mark.usefixtures("fresh_torch")
OURS = {"library_calls": False}


@pytest.fixture
def plans(monkeypatch):
    """Each plan that is made."""
    found, build = [], specializations.build_plan
    monkeypatch.setattr(specializations, "build_plan", lambda *args: found.append(build(*args)) or found[-1])
    monkeypatch.setattr(Region, "_alive", type(Region._alive)())
    return found


class Layer(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        trained(self)

    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize("width", [16, 136])
def test_a_deeper_model_needs_no_more_plans_though_no_op_is_pytorch_s(plans, hardware, width):
    for depth in (5, 11):
        model, x = nn.Sequential(*(Layer(width) for _ in range(depth))).to(hardware), torch.randn(width + 8, width)
        before, (ours, explanation) = len(plans), compiled(model, OURS)
        with torch.no_grad():
            torch.testing.assert_close(ours(x.to(hardware)), model(x.to(hardware)), rtol=1e-4, atol=1e-4)
        assert not explanation.fallbacks
    assert before and len(plans) == before


def test_both_uses_of_a_product_join_its_kernel_though_one_is_needed_later(hardware):
    def block(x, w, a, b):
        h = x @ w
        return torch.special.bessel_j0(h * a), torch.special.bessel_j0((h * b).tanh())

    args = [torch.randn(40, 40, device=hardware) for _ in range(4)]
    ours, explanation = compiled(block, OURS)
    assert_alike(observe(ours, args), observe(block, args), 1e-4)
    assert [kernel.ops for kernel in explanation.kernels] == [("mm", "mul", "tanh")]


def test_many_lengths_share_a_few_plans(plans, hardware):
    def block(x, w):
        return F.layer_norm(x, [24]).softmax(1) * w, x.sum(1)

    ours, w = compiled(block, dynamic=True)[0], torch.randn(24, device=hardware)
    counts = []
    for length in random.Random(0).sample(range(30, 400), 60):
        x = torch.randn(3, length, 24, device=hardware)
        torch.testing.assert_close(ours(x, w), block(x, w), rtol=1e-4, atol=1e-4)
        counts.append(len(plans))
    assert counts[40] == counts[-1] <= 8


@pytest.mark.parametrize("axis", [0, 1])
def test_a_gpu_s_plans_for_sizes_that_vary_are_right_at_each(plans, axis):
    def block(x):
        return fw.softmax(x, axis=axis), fw.sum(x * x, axis=axis)

    ours, draws = fw.jit(block), random.Random(axis)
    ours._loosens = True
    for _ in range(12):
        x = torch.randn(draws.randrange(8, 40), draws.randrange(40, 500), dtype=torch.float32)
        got = [torch.from_numpy(to_host(y)) for y in ours(to_device(x.numpy(), "emulator"))]
        torch.testing.assert_close(got, [x.softmax(axis), (x * x).sum(axis)], rtol=1e-4, atol=1e-6)
    assert len(plans) <= 8


def test_a_function_remembers_only_so_many_plans(monkeypatch, plans):
    monkeypatch.setattr(function, "_MOST_BINDINGS", 6)
    monkeypatch.setattr(function, "_MOST_VARIANTS", 2)
    ours = compiled(lambda x: x.sum(0), dynamic=True)[0]
    for length, width in [*((n, 3) for n in range(2, 30)), (5000, 3), (2, 900), (70, 70), (2, 3)]:
        x = torch.randint(9, (length, width))
        assert torch.equal(ours(x), x.sum(0))
    (region,) = Region._alive.values()
    assert len(plans) > 2 and len(region._specializations) == 2 and len(region._bindings) <= 6


@pytest.mark.parametrize("is_run", [False, True])
def test_a_build_begun_early_is_kept_until_its_plan_runs_or_is_dropped(monkeypatch, is_run):
    monkeypatch.setattr(building, "_begun", type(building._begun)())
    monkeypatch.setattr(building, "_pool", ThreadPoolExecutor(1))
    x, ours = torch.randn(40), fw.jit(lambda x: x * 3)
    ours.plan(x)._begin(HOST)
    building._pool.shutdown()
    gc.collect()
    assert len(building._begun) == 1
    if is_run:
        torch.testing.assert_close(ours(x), x * 3)
    else:
        del ours
    gc.collect()
    assert not building._begun


STEP = """
import torch
from fusewright.api import specializations
from fusewright.system import progress

made, build = [], specializations.build_plan
specializations.build_plan = lambda *args: made.append(1) or build(*args)
progress._PATIENCE_SECONDS = 0.01
for gain in GAINS:
    x = torch.randn(5, 7, requires_grad=True)
    function = lambda x: (x * gain).softmax(1)
    got, want = torch.compile(function, backend="fusewright", dynamic=False)(x), function(x)
    pulls = [torch.autograd.grad(y[0, 0], x) for y in (got, want)]
    torch.testing.assert_close((got, pulls[0]), (want, pulls[1]))
    print(len(made))
"""


def test_a_second_process_plans_only_what_is_new_and_a_terminal_sees_progress(tmp_path, monkeypatch, capfd, plans):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", progress._PATIENCE_SECONDS)  # which the program changes
    monkeypatch.setitem(sys.modules, "first", types.ModuleType("first"))  # Dynamo may import it
    exec(STEP.replace("GAINS", "[2.0]"), vars(sys.modules["first"]))
    assert capfd.readouterr() == ("2\n", "") and len(plans) == 2
    screen, terminal = pty.openpty()
    command, environment = [sys.executable, "-c", STEP.replace("GAINS", "[2.0, 3.0]")], os.environ | {"TERM": "xterm"}
    second = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=terminal, text=True, check=True)
    assert second.stdout.split() == ["0", "2"] and b"fusewright is compiling" in os.read(screen, 1 << 16)


@pytest.mark.parametrize(("setting", "is_shown"), [("1", True), ("0", False)])
def test_the_progress_line_can_be_turned_off(monkeypatch, setting, is_shown):
    monkeypatch.setenv("FUSEWRIGHT_PROGRESS", setting)
    monkeypatch.setattr(progress, "_is_terminal", lambda: True)
    compilation = progress._Compilation()
    compilation.end()
    assert (compilation._thread is not None) == is_shown
