"""Profiles, and the page that shows a plan."""

import copy
import dataclasses
import itertools
import operator
import re

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.api import profiling
from fusewright.api.replay import PrivateCopies
from fusewright.explain import units
from fusewright.explain.page import diagram, layout
from fusewright.explain.page.document import folded
from fusewright.plan import timing
from fusewright.runtime import stopwatch
from fusewright.torch.runtime import region
from tests.explain.browser import PROGRAM, Browser
from tests.support import GPU, cuda_plan, normal, to_device, to_host

HOSTILE = "</title></script></pre>\"'><img src=x onerror=window.hacked=1>&amp;<!--\udc80"


def are_timed(kernels):
    return kernels and all(kernel.microseconds > 0 and kernel.share_of_ceiling > 0 for kernel in kernels)


@fw.jit
def centred(x, bias):
    y = fw.softmax(fw.astype(x, fw.float32) + bias)
    return fw.tanh(y - fw.max(y))


CENTRED = normal(64, 4096, dtype=np.float16), normal(4096)


def test_a_profile_times_each_kernel_and_leaves_the_plan_alone(hardware):
    args = [to_device(x, hardware) for x in CENTRED]
    profile, plan = fw.profile(centred, *args), centred.plan(*args)
    assert are_timed(profile.kernels)
    assert [(x.source, x.bytes_moved) for x in profile.kernels] == [(x.source, x.bytes_moved) for x in plan.kernels]
    assert len(re.findall(r"takes [\d.]+ [um]?s, at <?\d+% of the ceiling\n", str(profile))) == len(plan.kernels)
    assert "ceiling" not in str(plan) and {(x.microseconds, x.share_of_ceiling) for x in plan.kernels} == {(None, None)}
    rates = [x.bytes_moved / x.microseconds / x.share_of_ceiling for x in profile.kernels]
    assert rates == pytest.approx([fw.profile(centred, *args)._ceiling] * len(rates))


def test_a_profile_writes_once_and_repeats_on_valid_indices(hardware):
    """A second step from the first one's result would index outside the table."""

    def step(places, table, *, by):
        places += by
        return table[places]

    places = to_device(np.arange(8), hardware)
    assert are_timed(fw.profile(step, places, to_device(normal(16), hardware), by=8).kernels)
    assert to_host(places).tolist() == list(range(8, 16))


def test_each_run_of_a_kernel_starts_from_the_same_values(monkeypatch):
    x, seen, clock = np.zeros(8, np.float32), [], stopwatch.microseconds
    fw.profile(fw.negative, x)  # the ceiling is measured by now

    def watched(replay):
        return clock(replay._replace(run=lambda: (replay.run(), seen.append(x.tolist()))))

    monkeypatch.setattr(stopwatch, "microseconds", watched)
    monkeypatch.setattr(profiling, "PrivateCopies", lambda call, _, empty: PrivateCopies(call, (), empty))
    fw.profile(operator.iadd, x, 1)
    assert len(seen) > 1 and seen == [[1] * 8] * len(seen)


def test_a_profile_fails_as_the_call_would():
    with pytest.raises(fw.OutOfRangeError):
        fw.profile(lambda table, places: table[places], normal(16), np.arange(10, 18))
    with pytest.raises(fw.ArgumentError, match="emulator"):
        fw.profile(centred, *(to_device(x, "emulator") for x in CENTRED))


def test_a_reused_plan_is_profiled_at_the_calls_sizes():
    lookup, table = fw.jit(lambda table, places: table[places]), normal(100, 64)
    plan = lookup.plan(table, np.zeros(40, np.int64))
    for count in (48, 120):  # no more rows are read than the table has
        places = np.zeros(count, np.int64)
        profile = fw.profile(lookup, table, places)
        assert lookup.plan(table, places) is plan and f"returns float32[{count}, 64]" in str(profile)
        assert profile.kernels[0].bytes_moved == places.nbytes + (min(count, 100) + count) * 64 * 4


def test_a_tuned_function_is_profiled_as_it_will_run(monkeypatch):
    monkeypatch.setattr("fusewright.api.autotune._quickest", lambda *_: 1)
    function, x = fw.jit(lambda x: fw.sum(x * 3, axis=1), tune=True), normal(333, 2048)
    profile = fw.profile(function, x)
    function(x)
    assert profile.kernels[0]._code == function.plan(x).kernels[0]._code


def test_a_call_with_no_kernels_has_a_profile_and_a_page(tmp_path):
    profile = fw.profile(lambda x: x + 1, normal(0))
    profile.write_html(tmp_path / "page.html")
    assert not profile.kernels and "No kernel runs" in (tmp_path / "page.html").read_text()


def attention_gradients(q, k, v, out, lse):
    return fw.attention_backward(q, k, v, out, lse, out)


HEADS = [normal(2, 4, 128, 64, dtype=np.float16, seed=seed) for seed in range(4)]
SCORES = 2 * 4 * 128 * 128


@pytest.mark.parametrize(
    ("function", "args", "products", "remark"),
    [
        (lambda a, b: a @ b, (normal(3, 128, 64), normal(64, 256)), 3 * 128 * 64 * 256, ""),
        (fw.attention, HEADS[:3], 2 * SCORES * 64, ""),
        (lambda *x: fw.attention(*x, causal=True), HEADS[:3], 2 * SCORES * 64, " if masked scores count"),
        (attention_gradients, (*HEADS, normal(2, 4, 128)), 5 * SCORES * 64, ""),
    ],
    ids=["matmul", "attention", "causal", "gradients"],
)
def test_templates_show_their_arithmetic(function, args, products, remark):
    plan = cuda_plan(function, *args)
    plan.kernels = [dataclasses.replace(x, microseconds=1.0, share_of_ceiling=0.5) for x in plan.kernels]
    rates = re.findall(rf"at 50% of the ceiling and ([\d.]+) TFLOP/s{remark}\n", str(plan))
    assert sum(map(float, rates)) == pytest.approx(2 * products / 1e6, rel=0.01)


def test_quantities_round_into_the_next_unit():
    assert [units.duration(x) for x in (0.5, 999.7, 2.5e9)] == ["0.5 us", "1 ms", "2500 s"]
    assert [units.size(x) for x in (0, 999, 999_999)] == ["0 B", "999 B", "1 MB"]


@pytest.mark.gpu
def test_a_gpus_templates_bundles_and_split_reductions_are_profiled():
    def function(q, k, v, a, rows, small):
        for x in small:
            x *= 2
        return fw.attention(q, k, v, causal=True), fw.gelu(a @ a), fw.sum(rows)

    heads = [torch.randn(8, 16, 1024, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    a, rows = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16), torch.randn(1 << 26, device="cuda")
    small = [torch.ones(1000 + size, device="cuda") for size in range(3)]
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        profile = fw.profile(function, *heads, a, rows, small)
    GPU.synchronize()
    print(profile)
    assert are_timed(profile.kernels) and str(profile).count("FLOP/s") == 2 and timing._ceilings[GPU] > 0
    assert all(x.eq(2).all() for x in small)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(32, 32) for _ in range(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        for weight in self.weights:
            x = torch.tanh(torch.special.zeta(3, x) @ weight)
        return x.t()


def test_a_models_profile_has_both_passes_and_the_effects_of_one_call(hardware, fresh_torch):
    model, x, hooked = Layers().to(hardware), torch.randn(16, 32, device=hardware, requires_grad=True), []
    for tensor in (x, *model.weights):
        tensor.register_hook(hooked.append)
    state = torch.get_rng_state()
    profile = fw.torch.profile(model, x)
    assert are_timed(profile.kernels) and not region.observers
    assert re.findall(r"(\w+) graph: \d+ kernels in [\d.]+ [um]?s", str(profile)) == ["forward", "backward"]
    assert model.calls == 1 and torch.equal(state, torch.get_rng_state())
    assert not hooked and all(tensor.grad is None for tensor in (x, *model.weights))
    plain = fw.torch.explain(model, x)
    assert [x.ops for x in plain.kernels] == [x.ops for x in profile.kernels] and plain.fallbacks == profile.fallbacks
    assert "ceiling" not in str(plain)


def test_a_step_with_graph_breaks_and_its_own_backward_is_profiled(hardware, fresh_torch):
    def step(x, *, scale):
        y = torch.tanh(x)
        torch._dynamo.graph_break()
        (torch.tanh(y) * scale).sum().backward()

    x = torch.randn(16, 32, device=hardware, requires_grad=True)
    twin = x.detach().clone().requires_grad_()
    profile = fw.torch.profile(step, x, scale=3)
    step(twin, scale=3)
    assert are_timed(profile.kernels) and str(profile).count("backward graph") == 2
    torch.testing.assert_close(x.grad, twin.grad)


def test_a_shared_plan_is_timed_at_each_of_its_sizes(fresh_torch):
    def function(x, y):
        j0 = torch.special.bessel_j0
        return torch.tanh(j0(torch.tanh(j0(x)))), torch.tanh(j0(y))

    profile = fw.torch.profile(function, torch.randn(512), torch.randn(1024), dynamic=True)
    assert are_timed(profile.kernels) and sum(x.bytes_moved for x in profile.kernels) == 8 * (512 + 512 + 1024)


def arrows(plan):
    boxes = diagram.boxes_of(plan)
    return {(source.label, box.label) for box in boxes for source in box.sources}


def test_the_diagram_has_the_users_ops_and_follows_memory():
    plan = fw.jit(lambda x, w: fw.gelu(fw.layer_norm(x).T @ w)).plan(*[normal(256, 256, dtype=np.float16)] * 2)
    chain = ["in0", "layer_norm", "matmul", "gelu", "out0"]
    assert arrows(plan) == {*itertools.pairwise(chain), ("in1", "matmul")}
    plan.kernels = [dataclasses.replace(kernel, _computed=()) for kernel in plan.kernels]
    chain[2:4] = ["matmul, gelu"]
    assert arrows(plan) == {*itertools.pairwise(chain), ("in1", "matmul, gelu")}


def test_a_split_reductions_second_launch_only_adds_totals():
    plan = cuda_plan(lambda x: fw.sum(fw.exp(x)), normal(1 << 22))
    assert [kernel.ops for kernel in plan.kernels] == [("exp", "sum"), ("sum",)]
    assert arrows(plan) == set(itertools.pairwise(["in0", "exp", "sum", "sum", "out0"]))


def residuals(x, w):
    first = x = fw.exp(x)
    for _ in range(6):
        x = x + fw.relu(x @ w)
    return x * first


def updates(xs, places):
    for x in xs:
        x *= 2
    xs[0][places] = 1


def norm_gradients(x, gain, cotangent):
    return fw.vjp(fw.rms_norm, x, gain)[1](cotangent)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (residuals, (normal(128, 128), normal(128, 128))),
        (updates, ([normal(100 + size) for size in range(12)], np.arange(3))),
        (norm_gradients, (normal(2048, 512), normal(512), normal(2048, 512))),
        (lambda x: (fw.sum(x), fw.zeros((7,)), x.T.copy()), (normal(1024, 1024),)),
    ],
    ids=["deep", "wide", "split", "plain"],
)
def test_the_layout_shows_every_kernel_and_no_box_covers_another(function, args):
    plan = cuda_plan(function, *args)
    boxes = diagram.boxes_of(plan)
    found = layout.lay_out(boxes, lambda box: 8 * len(box.label))
    assert {box.kernel for box in boxes} - {None} == set(range(len(plan.kernels)))
    assert all(any(box in other.sources for other in boxes) != (box.kind == "output") for box in boxes)
    assert len(found.arrows) == sum(len(box.sources) for box in boxes)
    assert all(b.row == a.row + 1 for route in found.arrows for a, b in itertools.pairwise(route))
    assert all(-1e-6 < x.x - x.width / 2 < x.x + x.width / 2 < found.width + 1e-6 for x in found.spots)
    for a, b in itertools.combinations(found.spots, 2):
        assert a.row != b.row or abs(a.x - b.x) > (a.width + b.width) / 2


def test_repeats_are_folded():
    assert list(folded("xaabaabaabyy")) == [("x", 1), ("aab", 3), ("y", 2)]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if PROGRAM is None:
        pytest.skip("needs Chromium on the PATH")
    running = Browser(tmp_path_factory.mktemp("browser"))
    yield running
    running.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a plan's or an explanation's page, which must ask for nothing else and log nothing."""
    path = tmp_path / "page.html"

    def show(subject, **screen):
        subject.write_html(path)
        browser.open(path, **screen)

    yield show
    assert browser.requests == [path.as_uri()] and not browser.complaints


def shown(browser):
    """The text of each kernel's details that can be seen."""
    return list(filter(None, browser.each(".details", "x.checkVisibility() && x.innerText")))


#: The relative luminance of a CSS colour, as a screen shows it.
LUMINANCE = """(colour => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d");
  pen.fillStyle = colour;
  pen.fillRect(0, 0, 1, 1);
  const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(x => ((x / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b;
})"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_ops_have_their_kernels_colour_and_can_be_read(browser, show, scheme):
    plan = centred.plan(*CENTRED)
    show(plan, scheme=scheme)
    part = "getComputedStyle(x.querySelector('{}'))".format
    boxes = browser.each(".op", f"[x.querySelector('.label').textContent, {part('rect')}.stroke]")
    colours = browser.each(".plan .chip", "getComputedStyle(x).backgroundColor")
    assert len(set(colours)) == len(plan.kernels) > 1 and {colour for _, colour in boxes} == set(colours)
    for kernel, colour in zip(plan.kernels, colours, strict=True):
        assert {label for label, own in boxes if own == colour} == set(kernel.ops) - {"astype"}
    for pair in browser.each(".op", f"[{part('rect')}.fill, {part('.label')}.fill].map({LUMINANCE})"):
        assert (max(pair) + 0.05) / (min(pair) + 0.05) > 4.5 and (pair[0] > pair[1]) == (scheme == "light")
    assert all(browser.each("svg .label", "x.getBBox().width < x.parentNode.querySelector('rect').getBBox().width"))


def test_a_click_or_the_keyboard_shows_a_kernel(browser, show):
    plan = fw.profile(centred, *CENTRED)
    show(plan)

    def require(number):
        (text,), kernel = shown(browser), plan.kernels[number]
        assert f"Kernel {number}\n" in text and ", ".join(kernel.ops) in text and plan._speed(kernel) in text
        assert all(why[1:] in text for why in kernel._boundaries) and f"{kernel.name}(" in text
        source = "\n\n".join(browser.each(".details:not([hidden]) pre", "x.textContent"))
        assert source == kernel.source.strip()

    for number in range(len(plan.kernels)):
        browser.press("Tab")
        require(number)
    browser.press("Enter")
    assert browser.evaluate("document.activeElement.className") == "details"
    browser.press("Escape")
    assert not shown(browser) and browser.evaluate("document.activeElement.matches('.kernel:last-child')")
    for number in range(len(plan.kernels)):
        browser.click(f".kernel[aria-controls$='-{number}'] .op")
        require(number)


def test_a_models_page_shows_each_plan_once_and_fits_a_phone(browser, show, fresh_torch):
    profile = fw.torch.profile(Layers(), torch.randn(16, 32))
    show(profile, width=360, height=700)
    counts = [int(count or 1) for count in browser.each(".plan h3", r"x.innerText.match(/runs (\d+)/)?.[1]")]
    launches = browser.each(".plan", "x.querySelectorAll('.kernel').length")
    assert max(counts) > 1 and np.dot(counts, launches) == len(profile.kernels)
    order = " ".join(browser.each(".order", "x.innerText"))
    assert profile.fallbacks and all(f"{op}: {reason}" in order for op, reason in profile.fallbacks)
    assert browser.each(".repeat", "true") and not shown(browser)
    browser.click(".order .repeat .row")
    assert "which is left to PyTorch" in shown(browser)[0]
    assert browser.each("html", "x.scrollWidth <= x.clientWidth") == [True]
    browser.click("#close")
    assert not shown(browser)


def test_the_users_text_stays_text(browser, show):
    plan = copy.copy(centred.plan(*CENTRED))
    texts = {"name": HOSTILE, "source": HOSTILE, "ops": (HOSTILE,), "_boundaries": (HOSTILE,), "_computed": ()}
    plan.kernels = [dataclasses.replace(kernel, **texts) for kernel in plan.kernels]
    explanation = fw.torch.Explanation()
    explanation._title, explanation._graphs = HOSTILE, [(HOSTILE, [fw.torch.Fallback(HOSTILE, HOSTILE), plan])]

    def named(x, bias):
        return centred(x, bias)

    named.__name__, expected = HOSTILE, HOSTILE.replace("\udc80", "\\udc80")
    for subject in (fw.profile(named, *CENTRED), explanation):
        show(subject)
        browser.click(".kernel:last-child .op")
        assert browser.each("h1", "x.textContent") == [expected] and expected in browser.evaluate("document.title")
        assert browser.each("img, script, [onerror]", "x.tagName") == ["SCRIPT"]
        assert browser.evaluate("window.hacked") is None
    assert shown(browser)[0].count(expected) == 4 and browser.each(".fallback code", "x.textContent") == [expected]
    assert set(browser.each(".kernel", "x.ariaLabel")) == {expected}
