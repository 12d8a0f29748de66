"""What a long-lived service needs of the back end: any names, many threads, bounded memory, and no hidden errors."""

import gc
import html.parser
import logging
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright as fw
from fusewright.plan import Plan
from fusewright.torch import eager_validation
from fusewright.torch.capture import call_validation
from fusewright.torch.runtime import region, region_sequence, streams
from tests.torch.support import compiled

pytestmark = pytest.mark.usefixtures("fresh_torch")

#: Each has a word that no generated code does.
NAMES = ["quoted'\"\\", "broken\nline", "*/ comment /*", "</pre><script>marked()</script>", "größe_名前"]
WORDS = ["quoted", "broken", "comment", "marked", "größe"]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.PReLU() for name in NAMES})
        for name in NAMES:
            self.register_parameter(f"p{name}", nn.Parameter(torch.randn(8)))
            self.register_buffer(f"b{name}", torch.randn(8))

    def forward(self, given):
        torch._assert_async(given[NAMES[0]].isfinite().all(), "".join(NAMES))  # text that reaches the ATen graph
        return {
            name: layer(given[name] * getattr(self, f"p{name}") + getattr(self, f"b{name}"))
            for name, layer in self.layers.items()
        }


Named.__name__ = "".join(NAMES)


class Page(html.parser.HTMLParser):
    """The text of its scripts, and all other text."""

    def __init__(self, path):
        super().__init__()
        self.scripts = self.text = ""
        self.feed(path.read_text("utf-8"))

    def handle_data(self, data):
        self.scripts += data * (self.cdata_elem == "script")
        self.text += data * (self.cdata_elem is None)


def test_the_users_names_stay_out_of_code_and_are_text_in_a_page(caplog, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fusewright"), "handlers", [caplog.handler])
    model, given, results = Named(), {name: torch.randn(3, 8) for name in NAMES}, []
    model.register_forward_hook(lambda _, __, result: results.append(result))
    with caplog.at_level(logging.DEBUG, "fusewright"), torch.no_grad():
        explanation = fw.torch.explain(model, given)
    torch.testing.assert_close(results[0], model(given))
    code = [message for message in caplog.messages if message.startswith(("host code", "kernel"))]
    assert {message.split()[0] for message in code} == {"host", "kernel"}
    assert not [word for word in WORDS for text in code if word in text]
    explanation.write_html(tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert "".join(NAMES) in page.text and page.scripts and "marked" not in page.scripts


def gated(x, w):
    return F.gelu(x * w).sum(-1)


def test_eight_threads_share_a_compiled_function():
    """They start together, so they race to compile the backward pass and to plan each new length."""
    # In torch 2.11, threads would leave `dynamic` and `fullgraph` set for the whole process, and so for later tests.
    ours, start = torch.compile(gated, backend="fusewright"), threading.Barrier(8)
    first, before = torch.randn(64, 16, requires_grad=True), set(region.Region._alive)
    torch._dynamo.mark_dynamic(first, 0)
    ours(first, torch.randn(16))  # or Dynamo traces it once for each thread

    def work(seed):
        random = torch.Generator().manual_seed(seed)
        start.wait()
        for step in range(20):
            x = torch.randn(32 * (2 + (seed + step) % 3), 16, generator=random, requires_grad=True)
            w = torch.randn(16, generator=random)
            got, want = ours(x, w), gated(x.double(), w.double()).float()
            torch.testing.assert_close(got, want)
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))

    with torch.compiler.set_stance("fail_on_recompile"), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(set(region.Region._alive) - before) >= 2  # forward and backward


def test_compiles_that_overlap_leave_warnings_on():
    before, entered, left = list(warnings.filters), threading.Event(), threading.Event()

    def later():
        with eager_validation.real_execution():
            entered.set()
            left.wait()

    with ThreadPoolExecutor(1) as pool:
        with eager_validation.real_execution():
            pool.submit(later)
            entered.wait(60)
        left.set()
    assert entered.is_set() and warnings.filters == before


def test_regions_and_plans_go_with_their_graphs():
    before = set(region.Region._alive)
    ours, explanation = compiled(lambda x: x.cos() * 3)
    x = torch.randn(5)
    torch.testing.assert_close(ours(x), x.cos() * 3)
    plans = [weakref.ref(part) for _, parts in explanation._graphs for part in parts]
    assert plans and set(region.Region._alive) - before
    del ours, explanation
    torch.compiler.reset()
    gc.collect()
    assert set(region.Region._alive) <= before and not any(plan() for plan in plans)


def test_only_so_many_streams_are_remembered(monkeypatch):
    class CudaStream:
        def __init__(self, device):
            pass

    monkeypatch.setattr(streams, "Stream", CudaStream)
    states = weakref.WeakSet(streams._stream(-1, stream) for stream in range(5000))
    assert 0 < len(states) < 5000


ERRORS = [fw.MismatchError, MemoryError, KeyboardInterrupt]


def test_an_error_inside_a_run_reaches_the_caller(monkeypatch):
    """In a first call and in a warm one; and neither is run again, here or in eager."""
    waiting, bind = [], Plan._bind

    def failing(*args):
        run = bind(*args)

        def call(*args):
            if waiting:
                raise waiting.pop()
            return run(*args)

        return call

    monkeypatch.setattr(Plan, "_bind", failing)
    monkeypatch.setattr(region_sequence, "_MOST_RECORDINGS", 0)  # a launch table would not call it
    ours, x = torch.compile(lambda x: x.cos() * 3, backend="fusewright"), torch.randn(5)
    for _ in range(2):
        for error in ERRORS:
            waiting.append(error("as arranged"))
            with pytest.raises(error, match="as arranged"):
                ours(x)
        torch.testing.assert_close(ours(x), x.cos() * 3)


@pytest.mark.parametrize("module", [eager_validation, call_validation])
def test_running_out_of_memory_is_not_taken_for_eager_s_refusal(module, monkeypatch):
    def failing(*_):
        raise MemoryError("as arranged")

    monkeypatch.setattr(module, "_run", failing)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="MemoryError: as arranged"):
        torch.compile(lambda x: x.cos() * 3, backend="fusewright")(torch.randn(5))
