"""Illegal schedules, fusions and calls are refused with the reason, as early as it is known."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cuda.targets import cuda_target
from fusewright.fusion.by_hand import verify_by_hand
from tests.support import assert_same, call, fusion_of, integers, normal, to_device

MATRIX = (None, None)


def softmax():
    return fw.Schedule(fusion_of(fw.softmax, MATRIX))


def by_rows(s, threads=32):
    return s["out0"].split(1, threads).parallelize(0, "block.x").parallelize(2, "thread.x").propagate()


AT_THE_CALL = {
    "two axes on one thread index": (
        lambda s: s["sum"].split(1, 8).split(0, 4).parallelize(1, "thread.x"),
        lambda s: s["sum"].parallelize(3, "thread.x"),
        'loop 3 of the reduction "sum".*thread.x: loop 1 has it.*Merge the two',
    ),
    "a vector outside": (
        lambda s: s["out0"].split(0, 4),
        lambda s: s["out0"].parallelize(1, "vector"),
        'loop 1 of the store "out0".*must be innermost. Reorder',
    ),
    "a vector moved outside": (
        lambda s: s["out0"].split(1, 4).parallelize(2, "vector"),
        lambda s: s["out0"].reorder([2, 1]),
        "must be innermost",
    ),
    "too many threads": (
        lambda s: s["max"].split(1, 64).split(0, 32).parallelize(1, "thread.y"),
        lambda s: s["max"].parallelize(3, "thread.x"),
        r'loops \[1, 3\] of the reduction "max".*2048 threads.*1024 at most. Split further',
    ),
    "a reduction inside its broadcast": (
        by_rows,
        lambda s: s["sum"].compute_at(s["out0"], -1),
        'past a reduction: every iteration of loop 1 of the store "out0".*"sum".*Compute it at loop 0',
    ),
    "an operand past its reduction": (by_rows, lambda s: s["exp"].compute_at("out0", 1), "past a reduction"),
    "a consumer at its producer": (by_rows, lambda s: s["sum"].compute_at("max", 0), "does not read it"),
    "a loop of the consumer": (
        lambda s: s["sum"].compute_at("out0", 0),
        lambda s: s["sum"].split(0, 2),
        'belongs to the store "out0".*Change it there',
    ),
    "a merge across a producer": (
        lambda s: s["sum"].compute_at("out0", 0),
        lambda s: s["out0"].merge(0),
        "computed between them",
    ),
    "a reorder across a producer": (
        lambda s: s["sum"].compute_at("out0", 0),
        lambda s: s["out0"].reorder([1, 0]),
        "computed between those",
    ),
    "threads of unknown number": (id, lambda s: s["exp"].parallelize(1, "thread.x"), "run-time extent. Split or bound"),
    "a large cluster": (lambda s: s["sum"].split(1, 16), lambda s: s["sum"].parallelize(2, "cluster"), "8 blocks"),
    "a merge of unlike loops": (id, lambda s: s["sum"].merge(0), "only one of them is a reduction"),
    "a merge of the last loop": (id, lambda s: s["out0"].merge(-1), "is the innermost"),
    "a bound loop": (by_rows, lambda s: s["sum"].split(0, 2), "a bound loop cannot change"),
    "a short bound": (lambda s: s["sum"].split(1, 100), lambda s: s["sum"].bound(2, 64), "it runs to 100"),
    "rfactor of a row": (id, lambda s: s["sum"].rfactor([0]), "reduction loops only"),
    "no such loop": (id, lambda s: s["exp"].split(2, 4), "has no loop 2"),
    "a factor of 0": (id, lambda s: s["exp"].split(0, 0), "Use 1 to"),
    "a float factor": (id, lambda s: s["exp"].split(0, 2.0), "must be an int"),
    "no such binding": (id, lambda s: s["exp"].parallelize(0, "warp"), "Use one of: block.x"),
    "no such memory": (id, lambda s: s["exp"].cache("texture"), "Use one of: registers, shared"),
    "no such tensor": (id, lambda s: s["summ"], "Did you mean 'sum'"),
    "another fusion's tensor": (id, lambda s: s[fw.Fusion().input((3,), fw.float32)], "not of this schedule's fusion"),
}


@pytest.mark.parametrize("name", AT_THE_CALL)
def test_a_step_is_refused_at_the_call_and_changes_nothing(name):
    prepare, step, words = AT_THE_CALL[name]
    prepare(s := softmax())
    before = str(s)
    with pytest.raises(fw.ScheduleError, match=words):
        step(s)
    assert str(s) == before


def shared_row(s):
    by_rows(s)
    s["exp"].cache("shared").parallelize(0, "block.x").bound(1, 100_000).split(1, 32).parallelize(2, "thread.x")


def threads_of_two_stages(s):
    by_rows(s, 512)
    s["max"].parallelize(2, "serial").split(2, 4).parallelize(3, "thread.y")


def registers_of_another_thread(s):
    by_rows(s)
    s["exp"].cache("registers").parallelize(0, "block.x").bound(1, 64).split(1, 2).parallelize(1, "thread.x")


def cache_of_another_block(s):
    by_rows(s)
    s["exp"].cache("shared").bound(0, 4).parallelize(1, "block.x")


def reader_outside_the_loop(s):
    by_rows(s)
    s["exp"].compute_at("sum", 1)


AT_COMPILE = {
    shared_row: r'400\d+ bytes of shared memory.*value "exp".*float32\[3125, 32\]. Use smaller tiles',
    lambda s: by_rows(s) and s["exp"].cache().parallelize(0, "block.x"): '"exp".*unknown size.*loop 1.*bound it',
    lambda s: None: '"max".*unknown size.*loop 0',
    threads_of_two_stages: '2048 threads.*512 on thread.x.*4 on thread.y for the reduction "max"',
    registers_of_another_thread: 'another thread produces.*cache\\("shared"\\)',
    cache_of_another_block: "another block produces.*leave out cache",
    reader_outside_the_loop: '"exp".*computed in loop 1 of the reduction "sum".*store "out0".*outside that loop',
    lambda s: by_rows(s) and s["sum"].parallelize(1, "block.y"): 'loop 1 of the reduction "sum".*blocks cannot wait',
    lambda s: s["out0"].bound(0, 512).propagate(): "private memory",
    lambda s: s["out0"].parallelize(0, "block.x").split(1, 2000).parallelize(2, "unroll").propagate(): "2000 times",
}


@pytest.mark.parametrize(("steps", "words"), AT_COMPILE.items())
def test_a_schedule_is_refused_at_compile(steps, words):
    steps(s := softmax())
    with pytest.raises(fw.ScheduleError, match=words):
        s.compile("emulator")


@pytest.mark.parametrize("device", ["emulator", "cpu"])
def test_a_refusal_names_a_stage_and_a_loop_that_the_schedule_has(device):
    s = fw.Schedule(fusion_of(lambda x: x - fw.sum(x, axis=0), MATRIX))
    s["sum"].split(0, 32).parallelize(1, "thread.x")
    with pytest.raises(fw.ScheduleError, match=r'the reduction "sum" .*unknown size.* of loop 2,'):
        s.compile(device)


def test_an_older_gpu_has_no_clusters():
    s = softmax()
    s["out0"].parallelize(0, "block.x").split(1, 2).parallelize(2, "cluster").propagate()
    with pytest.raises(fw.ScheduleError, match="sm_80 has no clusters"):
        verify_by_hand(s._draft, cuda_target(80))


def test_a_call_that_does_not_suit_is_refused_before_anything_is_written(device):
    fusion = fw.Fusion()
    x, y = fusion.input((None, 8), fw.int64), fusion.input(MATRIX, fw.int64)
    fusion.output(out := x + y, into=x)
    s = fw.Schedule(fusion)
    s[out].bound(0, 16)
    run, x = s.compile(device), integers(4, 8)
    calls = [
        (fw.ShapeError, r"needs in1.shape\[0\] == in0.shape\[0\]", x, x[:1].copy()),
        (fw.ShapeError, r"in0.shape\[1\] == 8", x[:, :4], x[:, :4].copy()),
        (fw.ShapeError, "declared as int64", x, x[0].copy()),
        (fw.DTypeError, "got float32", x, normal(4, 8)),
        (fw.ArgumentError, "has 2 inputs, but got 1", x),
        (fw.ArgumentError, "an array for each input", x, 3),
        (fw.ArgumentError, "one array", x, x),
        (fw.ScheduleError, "it runs to 17", integers(17, 8), integers(17, 8)),
    ]
    for error, words, *args in calls:
        with pytest.raises(error, match=words):
            call(device, run, *args)
    assert_same(x, integers(4, 8))
    twin = to_device(x, device)
    assert run(twin, to_device(x.copy(), device)) is (x if device == "emulator" else twin)


@pytest.mark.gpu
def test_a_schedule_runs_only_on_its_own_device():
    s = fw.Schedule(fusion_of(fw.exp, (None,)))
    for compiled_for, given in (("cuda", "cpu"), ("cpu", "cuda"), ("emulator", "cuda")):
        with pytest.raises(fw.ArgumentError, match="Move"):
            s.compile(compiled_for)(to_device(normal(4), given))


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda fusion, x: fusion.input((2.5,), fw.float32), fw.ArgumentError, "ints and Nones"),
        (lambda fusion, x: fusion.input((-1,), fw.float32), fw.ShapeError, "Use None"),
        (lambda fusion, x: x + np.ones(3), fw.ArgumentError, "fusion.input"),
        (lambda fusion, x: x + fw.Fusion().input(MATRIX, fw.float32), fw.TracingError, "another fusion"),
        (lambda fusion, x: len(x), fw.TracingError, "Declare that length"),
        (lambda fusion, x: fusion.output(3), fw.ArgumentError, "tensors"),
        (lambda fusion, x: fusion.output(x > 0, into=x), fw.DTypeError, "astype"),
        (lambda fusion, x: fusion.output(x, into=x * 2), fw.ArgumentError, "one of the fusion's inputs"),
        (lambda fusion, x: [fusion.output(-x, into=x) for _ in range(2)], fw.ArgumentError, "two outputs"),
        (lambda fusion, x: fw.Schedule(fusion), fw.ScheduleError, "no outputs"),
        (lambda fusion, x: fusion.output(-x) or fw.Schedule(fusion)[x * 2], fw.ScheduleError, "no output .* needs"),
        (lambda fusion, x: fusion.output(-x) or fw.Schedule(fusion).compile("tpu"), fw.ArgumentError, "'emulator'"),
    ],
)
def test_a_fusion_refuses_what_it_cannot_express(build, error, words):
    fusion = fw.Fusion()
    with pytest.raises(error, match=words):
        build(fusion, fusion.input(MATRIX, fw.float32))


def test_an_output_does_not_follow_its_operand_into_a_reduction_that_it_needs():
    s = fw.Schedule(fusion_of(lambda x: x - fw.sum(x, axis=1, keepdims=True), MATRIX))
    s["in0"].compute_at(s["sum"].parallelize(0, "block.x"), 1)
    with pytest.raises(fw.ScheduleError, match=r'before the reduction "sum".* is finished'):
        s.compile("cpu")
