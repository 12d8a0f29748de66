"""Schedules on `fw.jit` functions: the automatic ones as Python, edited ones, and tuned ones."""

import numpy as np
import pytest
import scipy.special

import fusewright as fw
from tests.plan.test_plans import ONE_KERNEL, operands
from tests.support import (
    assert_close,
    assert_same,
    bfloat16,
    call,
    fusion_of,
    integers,
    normal,
    plan,
    to_device,
    to_host,
)


def defined(source):
    exec(source, scope := {})
    return scope["schedule"]


SEVERAL_KERNELS = {
    "sum_of_softmax": lambda x, y, w: fw.sum(fw.softmax(x * y), axis=(0, 1)),
    "long_sum": lambda x, y, w: fw.sum(x * y),
    "assignment": lambda x, y, w: fw.put(x, fw.arange(3) * 2, y[:, :3] * w, axis=1),
}


@pytest.mark.parametrize("name", ONE_KERNEL | SEVERAL_KERNELS)
def test_an_automatic_schedule_prints_as_python_that_makes_the_same_kernel(device, name):
    function, args = (ONE_KERNEL | SEVERAL_KERNELS)[name], operands(bfloat16)
    automatic = plan(device, function, *args).kernels
    schedules = {number: defined(kernel.schedule) for number, kernel in enumerate(automatic)}
    is_whole = "schedule=schedule" in automatic[0].schedule
    assert is_whole or ("schedule={0: schedule}" in automatic[0].schedule and name == "assignment")
    by_hand = fw.jit(function, schedule=schedules[0] if is_whole else schedules)
    again = plan(device, by_hand, *args)
    assert "hand-written" in str(again)
    assert [kernel.source for kernel in again.kernels] == [kernel.source for kernel in automatic]


def test_an_edited_schedule_runs(device):
    x = normal(9, 256)
    source = plan("emulator", fw.softmax, x).kernels[0].schedule
    assert "split(2, 32)" in source
    function = fw.jit(fw.softmax, schedule=defined(source.replace("split(2, 32)", "split(2, 8)")))
    assert_close(call(device, function, x), scipy.special.softmax(x.astype(np.float64), -1), ulps=8)
    assert device == "cpu" or "of 8x4 threads" in str(plan(device, function, x))


def resident_rows(s, threads=32):
    (out,) = s.outputs
    s.inputs[0].cache("registers")
    out.parallelize(0, "block.x").bound(1, 1 << (out.extents[1] - 1).bit_length()).split(1, threads)
    out.parallelize(1, "unroll").parallelize(2, "thread.x").propagate()


def centred(x, scale):
    return (x - fw.sum(x, axis=1, keepdims=True)) * scale


def test_a_schedule_sees_the_sizes_of_each_call_that_needs_a_plan(device):
    function, plans = fw.jit(centred, schedule=resident_rows), set()
    for shape in [(5, 100), (9, 120), (1, 70), (4, 300)]:
        x = integers(*shape)
        assert_same(call(device, function, x, 3), (x - x.sum(1, keepdims=True)) * 3)
        plans.add(plan(device, function, x, 3))
    assert len(plans) == 2


def test_a_fusions_schedule_and_a_methods_can_be_attached():
    s = fw.Schedule(fusion_of(lambda x: centred(x, 2), (None, 40), dtype=np.int64))
    resident_rows(s)

    class Layer:
        @fw.jit(schedule=s)
        def forward(self, x):
            return centred(x, 2)

    x = integers(3, 40)
    assert_same(Layer().forward(x), (x - x.sum(1, keepdims=True)) * 2)
    assert 'parallelize(2, "thread.x")' in Layer().forward.plan(x).kernels[0].schedule


def test_what_cannot_be_attached_is_refused():
    with pytest.raises(fw.ArgumentError, match="got a str"):
        fw.jit(fw.exp, schedule="def schedule(s): pass")
    with pytest.raises(fw.ScheduleError, match="kernel 1, but the automatic plan for this call has 1"):
        fw.jit(fw.exp, schedule={1: print})(normal(3))
    with pytest.raises(fw.ScheduleError, match="Only take steps"):
        fw.jit(fw.exp, schedule=lambda s: s.compile())(normal(3))


def test_the_cpu_checks_indices_before_a_schedule_by_hand_writes():
    def update(x, table, ids):
        x += table[ids]

    x, table = np.zeros(4, np.int64), np.arange(1, 4)
    function = fw.jit(update, schedule=lambda s: s.outputs[0].split(0, 2))
    with pytest.raises(fw.OutOfRangeError):
        function(x, table, np.array([0, 1, 2, 3]))
    assert not x.any()
    function(x, table, np.array([0, 1, 2, 0]))
    assert_same(x, [1, 2, 3, 1])


@pytest.mark.parametrize("kind", ["function", "fusion"])
def test_tune_keeps_the_quickest_variant_and_leaves_the_arguments_alone(hardware, kind, monkeypatch, capsys):
    def update(x):
        x -= fw.sum(x, axis=1, keepdims=True)

    measure, made_up = fw.runtime.stopwatch.microseconds, iter([30.0, 10.0, 20.0])
    monkeypatch.setattr(fw.runtime.stopwatch, "microseconds", lambda replay: (measure(replay) > 0) * next(made_up))
    x = integers(6, 200)
    twin, target = (
        to_device(x.copy(), hardware),
        update if kind == "function" else fusion_of(update, (None, 200), dtype=x.dtype),
    )
    best = fw.tune(target, resident_rows, {"threads": [32, 2048, 64, 128]}, twin)
    assert "Tuning" in capsys.readouterr().err
    assert best.parameters == {"threads": 64}
    assert [(trial.parameters["threads"], trial.microseconds) for trial in best.trials] == [
        (64, 10),
        (128, 20),
        (32, 30),
        (2048, None),
    ]
    assert "2048 threads" in best.trials[-1].problem and "threads=64: 10.0 us" in str(best)
    assert_same(to_host(twin), x)
    assert fw.check(best, twin).error == 0
    best(twin)
    assert_same(to_host(twin), x - x.sum(1, keepdims=True))
    assert "split(1, 64)" in best.function.plan(twin).kernels[0].schedule


def test_tune_never_keeps_a_wrong_variant(monkeypatch):
    from fusewright.ops.pointwise import PRIMITIVES

    def schedule(s, spelling):
        monkeypatch.setitem(PRIMITIVES["negative"].spellings, ("cpu", "float32"), spelling)

    best = fw.tune(fw.negative, schedule, {"spelling": ["{0}", "-{0}"]}, normal(50), progress=False)
    assert best.parameters == {"spelling": "-{0}"} and "differs from the reference" in best.trials[1].problem
    with pytest.raises(fw.ScheduleError, match="no variant"):
        fw.tune(fw.negative, schedule, {"spelling": ["{0}"]}, normal(50), progress=False)
