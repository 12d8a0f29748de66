"""Seeing where a compiled model's time goes: profiles, source lines, `torch.profiler`, the logs and the warnings."""

import inspect
import logging
import pickle
import re

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import fusewright as fw
from fusewright.runtime import stopwatch
from fusewright.torch import fallbacks
from fusewright.torch.lowering import registry

pytestmark = pytest.mark.usefixtures("fresh_torch")


@torch.library.custom_op("profiling::scale_", mutates_args=("x",))
def scale_(x: torch.Tensor, factor: float) -> None:
    x.mul_(factor)


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr(stopwatch, "_MOST", stopwatch._FEWEST)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + at for at, line in enumerate(lines) if text in line)
    return f"{__file__}:{number}"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(300, 40)

    def forward(self, x):
        rows = x.softmax(1)
        columns = rows.roll(1, 0).flip(1).softmax(1) + rows
        return self.linear(columns)


def test_each_kernel_and_fallback_has_its_time_and_the_user_s_line(tmp_path):
    profile = fw.torch.profile(Model(), torch.randn(200, 300, requires_grad=True))
    rows, columns, linear = (line_of(Model, text) for text in ("rows =", "columns =", "return"))
    assert [x.locations for x in profile.kernels[:2]] == [(rows,), (columns,)]  # two ops of one name, in one region
    assert {line for x in profile.kernels[2:] for line in x.locations} == {rows, columns, linear}
    assert [(x.op, x.location) for x in profile.fallbacks] == [("aten.addmm", linear), *[("aten.mm", linear)] * 2]
    assert all(x.microseconds > 0 for x in (*profile.kernels, *profile.fallbacks))
    profile.write_html(tmp_path / "page.html")
    for text in (str(profile), (tmp_path / "page.html").read_text()):
        assert all(line.rpartition("/")[2] in text for line in (rows, columns, linear))
        assert re.search(r"aten\.addmm.*[\d.]+ [um]s", text)
    assert len(re.findall(r"left to PyTorch in [\d.]+ [um]s", str(profile))) == 2


def test_a_plan_that_two_lines_share_is_listed_at_each_and_drawn_once(tmp_path):
    def function(x):
        first = torch.special.bessel_j0(x).sin()
        return torch.special.bessel_j0(first).sin()

    explanation, lines = (
        fw.torch.explain(function, torch.randn(4)),
        [line_of(function, x) for x in ("first =", "return")],
    )
    assert [x.locations for x in explanation.kernels] == [(line,) for line in lines]
    explanation.write_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count('class="card plan"') == 1 and "runs 2 times" in page
    assert re.search(", ".join(f"[^<]*{line.rpartition('/')[2]}" for line in lines), page)


def test_a_fallback_is_still_a_pair():
    (fallback,) = fw.torch.explain(lambda x: torch.special.bessel_j0(x), torch.randn(3)).fallbacks
    op, reason = fallback
    assert fallback == fw.torch.Fallback(op=op, reason=reason) == pickle.loads(pickle.dumps(fallback))
    assert fallback.microseconds is None and fallback.location and fw.torch.Fallback(op, reason).location is None


def test_a_custom_op_and_its_copy_are_named_and_their_effects_happen_once(hardware, capfd):
    def function(x, state):
        old = x.sin()
        new = old.clone()
        scale_(new, 2.0)
        scale_(state, 3.0)
        torch.ops.aten._print("once")
        return old, new, torch.rand(3, device=x.device)

    x, state = torch.randn(8, device=hardware), torch.ones(4, device=hardware)
    torch.manual_seed(1)
    profile, after = fw.torch.profile(function, x, state), torch.rand(3, device=hardware)
    assert state.tolist() == [3] * 4 and capfd.readouterr().out == "once\n"
    torch.manual_seed(1)
    assert torch.equal(after, [torch.rand(3, device=hardware) for _ in range(2)][1])
    copied, in_place, *others = profile.fallbacks
    assert [copied.op, in_place.op, *(x.op for x in others)] == [*["profiling.scale_"] * 2, "aten._print", "aten.rand"]
    assert "x is copied" in copied.reason and "copied" not in in_place.reason
    assert copied.location == line_of(function, "scale_(new") and all(x.microseconds for x in profile.fallbacks)


def test_the_time_of_a_fallback_is_its_own(monkeypatch):
    """A clock that only the op advances."""
    now = [0.0]

    @torch.library.custom_op("profiling::slow", mutates_args=())
    def slow(x: torch.Tensor, seconds: float) -> torch.Tensor:
        now[0] += seconds
        return x.clone()

    slow.register_fake(lambda x, _: torch.empty_like(x))
    monkeypatch.setattr(stopwatch, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    profile = fw.torch.profile(lambda x: slow(slow(x, 0.25), 2.0), torch.randn(3))
    assert [x.microseconds for x in profile.fallbacks] == [0.25e6, 2e6] and "PyTorch in 2.25 s" in str(profile)


def test_only_the_branch_that_runs_is_timed():
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,)).exp()

    times = {x.ops[-1]: x.microseconds for x in fw.torch.profile(function, -torch.ones(9)).kernels}
    assert times["sin"] is None and times["cos"] and times["exp"]


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "jit"])
def test_torch_s_profiler_lists_cpu_kernels(mode):
    def function(x, index):
        return x[index] * 3

    ours = fw.jit(function) if mode == "jit" else torch.compile(function, backend="fusewright", mode=mode)
    x, index = torch.randn(5), torch.tensor([4, 1])
    for _ in range(3):
        ours(x, index)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = [ours(x, index) for _ in range(2)]
    assert all(torch.equal(y, function(x, index)) for y in results)
    (event,) = (event for event in profile.key_averages() if event.key.startswith("fused_"))
    assert event.count == 2
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]), pytest.raises(IndexError):
        ours(x, index.add_(5))


def test_output_code_shows_the_source_after_a_hit_too(monkeypatch, caplog):
    logger = torch._logging.getArtifactLogger("torch._inductor.codecache", "output_code")
    torch._logging.set_logs(output_code=True)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    try:
        for _ in range(2):
            torch.compiler.reset()
            torch._dynamo.utils.counters.clear()
            caplog.clear()
            torch.compile(lambda x: x.sin() + 1, backend="fusewright")(torch.randn(4))
            assert "fused_sin_add(" in caplog.text and "def run(args):" in caplog.text
    finally:
        torch._logging.set_logs()
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert not logger.isEnabledFor(logging.DEBUG)


def test_a_body_that_runs_in_eager_is_warned_of_once(fresh_torch):
    def function(x):
        for _ in range(2):
            x = flex_attention(x, x, x, score_mod=lambda score, *_: torch.special.bessel_j0(score))
        return x

    ours, x = torch.compile(function, backend="fusewright"), torch.randn(1, 1, 8, 16)
    ours(x), ours(x)
    ((text, *parts),) = fresh_torch
    assert re.match(r"flex_attention \[.*test_profiling.py:\d+\] runs in PyTorch, far more", text % tuple(parts))
    fresh_torch.clear()


@pytest.mark.parametrize(("is_returned", "warnings"), [(False, 1), (True, 0)])
def test_a_large_result_that_fusion_would_not_store_is_warned_of(is_returned, warnings, fresh_torch, monkeypatch):
    def function(x, y):
        table = torch.atan2(x[:, None], y)
        return table if is_returned else table.sum(1)

    find = registry.find
    monkeypatch.setattr(registry, "find", lambda op: None if op is torch.ops.aten.atan2.default else find(op))
    monkeypatch.setattr(fallbacks, "_LARGE_BYTES", 1 << 16)
    for length in (100, 200):  # only the second result is large
        torch.compile(function, backend="fusewright", dynamic=False)(torch.randn(length), torch.randn(length))
    assert len(fresh_torch) == warnings
    fresh_torch.clear()


def test_a_module_that_was_compiled_in_place_is_explained():
    class Activation(torch.nn.Module):
        def forward(self, x):
            return x.sin().softmax(-1)

    module = Activation()
    module.compile(backend="fusewright")
    assert [kernel.ops for kernel in fw.torch.explain(module, torch.randn(4, 8)).kernels] == [("sin", "softmax")]


def test_graph_breaks_are_listed(tmp_path):
    def function(x):
        y = x.sin()
        return y.cos() if y.sum() > 0 else y.exp()

    for _ in range(2):  # Dynamo's own counts last for the whole process
        explanation = fw.torch.explain(function, torch.rand(8))
        (reason,) = explanation.graph_breaks
        assert "branching" in reason and f"graph break: {reason}" in str(explanation)
    explanation.write_html(tmp_path / "page.html")
    assert "Data-dependent branching" in (tmp_path / "page.html").read_text()
    assert not fw.torch.explain(lambda x: x.sin(), torch.rand(8)).graph_breaks
