"""Whatever a user calls things, it stays text or is refused: in C++, in a printed schedule, and on a page."""

import ast
import html.parser

import numpy as np
import pytest

import fusewright as fw
from fusewright.ir.nodes import Failure
from fusewright.ops import indexing
from fusewright.ops.trace import current
from tests.support import HAS_NVRTC, assert_same, call, compile_for_cuda, cuda_plan, fusion_of, integers

PARTS = ['"', "'", "\n#error injected\n", "*/", "\\", "<script>injected</script>", "{0}}", "??/", "é😀", "\0"]
NAME = "".join(PARTS)


class Page(html.parser.HTMLParser):
    def __init__(self, plan, path):
        super().__init__()
        self.tags, self.texts = [], []
        plan.write_html(path)
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, _):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_the_names_of_functions_and_arguments_reach_no_code(tmp_path):
    def function(arrays, **options):
        return {NAME: fw.sum(arrays[NAME] * options[NAME], axis=1)}

    function.__name__ = function.__qualname__ = NAME
    x, y = integers(5, 8), integers(5, 8, seed=1)
    jitted = fw.jit(function)
    assert_same(jitted({NAME: x}, **{NAME: y})[NAME], (x * y).sum(1))
    plan = jitted.plan({NAME: x}, **{NAME: y})
    for kernel in (*plan.kernels, *cuda_plan(lambda x, y: function({NAME: x}, **{NAME: y}), x, y).kernels):
        assert "injected" not in kernel.source + kernel.schedule
    assert Page(plan, tmp_path / "plan.html").tags.count("script") == 1


def test_an_ops_label_and_a_checks_message_stay_text(device, tmp_path, monkeypatch):
    def function(x, places):
        return current().labelled(NAME, lambda: x[places] * 2)

    monkeypatch.setattr(indexing, "Failure", lambda error, _: Failure(error, NAME))
    x, places = integers(9), integers(20, low=0, high=9)
    assert_same(call(device, function, x, places), x[places] * 2)
    if device == "cpu":
        with pytest.raises(fw.OutOfRangeError) as refusal:
            call(device, function, x, places + 9)
        assert str(refusal.value) == NAME
    elif HAS_NVRTC:
        assert len(compile_for_cuda(function, x, places, both=False)) == 1
    plan = cuda_plan(function, x, places)
    (kernel,) = plan.kernels
    assert kernel.ops == (NAME,) and kernel.name.isidentifier() and kernel.source.isascii()
    assert [type(statement) for statement in ast.parse(kernel.schedule).body] == [ast.FunctionDef]
    page = Page(plan, tmp_path / "plan.html")
    assert page.tags.count("script") == 1 and NAME in page.texts


@pytest.mark.parametrize("name", [*PARTS, NAME], ids=range(len(PARTS) + 1))
def test_a_schedule_refuses_names_that_are_not_its_own(name):
    s = fw.Schedule(fusion_of(lambda x: fw.sum(x, axis=1), (4, 8), dtype=np.float32))
    stage, before = s["sum"], repr(s)
    steps = [
        lambda: s[name],
        lambda: stage.compute_at(name, 0),
        lambda: stage.compute_with(name, 0),
        lambda: stage.propagate([name]),
        lambda: stage.parallelize(0, name),
        lambda: stage.cache(name),
        lambda: stage.split(name, 2),
    ]
    for step in steps:
        with pytest.raises(fw.ScheduleError) as refusal:
            step()
        assert repr(name) in str(refusal.value)
    assert repr(s) == before
