"""Random graphs, shapes, strides and schedules. Each function is called twice, so that reused plans are tried too."""

import collections

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

import fusewright as fw
from tests import programs
from tests.schedule import random_schedules
from tests.support import assert_same, check, run

SHARDS = 8


@pytest.fixture(params=range(SHARDS))
def fuzz(request):
    def decorate(test):
        options = settings(
            max_examples=request.config.getoption("--examples") // SHARDS + 1,  # the first is always the simplest
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        return seed(request.config.getoption("--fuzz-seed") * SHARDS + request.param)(options(test))

    return decorate


@pytest.fixture(params=["dense", "irregular"])
def more_steps(request):
    return programs.IRREGULAR_STEPS if request.param == "irregular" else []


@pytest.mark.sampled(4)
def test_integer_programs_with_views_and_writes_match_numpy(device, fuzz, more_steps):
    steps = programs.EXACT_STEPS + more_steps

    @fuzz
    @given(programs.programs(steps), programs.shapes(), programs.INTEGER_DTYPES, programs.LAYOUTS)
    def property_holds(program, shapes, dtype, layouts):
        function = fw.jit(program.function(fw))
        for shape in shapes:
            ours, theirs = (programs.inputs(shape, dtype, layouts) for _ in range(2))
            want = program.function(np)(*theirs)
            for got, expected in zip(run(device, function, *ours) + ours, want + theirs, strict=True):
                assert_same(got, expected)

    property_holds()


@pytest.mark.sampled(4)
def test_float_programs_match_the_reference(device, fuzz, more_steps):
    steps = programs.FLOAT_STEPS + more_steps

    @fuzz
    @given(programs.programs(steps), programs.shapes(), programs.FLOAT_DTYPES, programs.LAYOUTS)
    def property_holds(program, shapes, dtype, layouts):
        function = fw.jit(program.function(fw))
        for shape in shapes:
            check(device, function, *programs.inputs(shape, dtype, layouts))  # raises on a mismatch

    property_holds()


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.sampled(3)
def test_random_schedules_are_right_or_refused(device, shard, request):
    count = request.config.getoption("--examples") // 2
    first = (request.config.getoption("--fuzz-seed") * SHARDS + shard) * count
    counts = sum(
        (random_schedules.attempt(seed, device) for seed in range(first, first + count)), collections.Counter()
    )
    assert counts["accepted"] > count / 3, counts
