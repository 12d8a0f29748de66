"""A compiled function reads and changes what is outside it as the plain function does. That is the oracle."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import math
import os
import random
import re
import sys
import threading
import types
import typing

import numpy as np
import pytest
import torch
from torch import nn

import fusewright as fw
from fusewright.api import invoking
from tests.api.support import assert_agree, assert_means_the_same, is_retraced, plain
from tests.support import assert_same, normal

pytestmark = pytest.mark.usefixtures("no_compiler")
GAIN, CALLS, TABLE = 2.0, 0, np.ones(3, np.float32)


@pytest.fixture(autouse=True)
def fresh_globals():
    yield
    globals().update(GAIN=2.0, CALLS=0, TABLE=np.ones(3, np.float32))


def collected(registry):
    return lambda function: registry.append(function) or function


# Each of these gives a function of x that only reads, and a function that changes what it reads.
READERS = []
reader = collected(READERS)


@reader
def a_global_in_a_helper():
    def helper(x):
        return x * GAIN + TABLE

    return lambda x: helper(x), lambda k: globals().update(GAIN=k / 3, TABLE=normal(3, seed=k))


@reader
def an_instance_shadows_its_class():
    class Layer:
        gain = 1.5

        def __call__(self, x):
            return x * self.gain + type(self).gain

    layer = Layer()
    return layer, lambda k: setattr(layer if k % 2 else Layer, "gain", k / 3)


@reader
def special_methods():
    class Settings:
        def __init__(self):
            self.values = {"rate": 1.0}

        def __getitem__(self, key):
            return self.values[key]

        def __getattr__(self, key):
            if key not in self.values:
                raise AttributeError(key)
            return self.values[key]

        def __len__(self):
            return len(self.values)

        def __iter__(self):
            yield from self.values.values()

    settings = Settings()
    return (
        lambda x: x * settings["rate"] + settings.rate * len(settings) + sum(settings) + getattr(settings, "k3", 0),
        lambda k: settings.values.update({"rate": k / 3, f"k{k}": 0.5}),
    )


@reader
def a_name_that_is_computed():
    options, names = argparse.Namespace(a1=1.0, a2=2.0), ["1"]
    return lambda x: x * getattr(options, "a" + names[0]) + len(vars(options)), lambda k: (
        setattr(options, f"a{k}", k / 3),
        names.__setitem__(0, str(k)),
    )


@reader
def inheritance_slots_and_properties():
    class Base:
        __slots__ = ("_scale",)

        @property
        def scale(self):
            return self._scale * GAIN

        def apply(self, x):
            return x * self.scale + TABLE

        @classmethod
        def shift(cls):
            return cls.offset

    class Derived(Base):
        __slots__ = ()
        offset = 1.0

        def apply(self, x):
            return super().apply(x) + self.shift() * isinstance(self, Base)

    layer = Derived()
    layer._scale = normal(3)

    def change(k):
        layer._scale, Derived.offset = normal(3, seed=k), k / 3
        globals().update(GAIN=k, TABLE=normal(3, seed=k + 9))

    return layer.apply, change


@reader
def containers_of_each_kind():
    state = types.SimpleNamespace(
        queue=collections.deque([1.0]), flags=set(), by_pair={(0, 1): normal(3)}, lists=collections.defaultdict(list)
    )

    def change(k):
        state.queue.appendleft(k / 3)
        state.flags ^= {"negate"}
        state.by_pair[0, 1] = normal(3, seed=k)
        state.lists[k].append(k)

    return (
        lambda x: (-x if "negate" in state.flags else x) * state.queue[0] + state.by_pair[0, 1] + len(state.lists),
        change,
    )


@reader
def defaults_partials_and_attributes_of_functions():
    def scaled(x, by=2.0, *, plus=0.0):
        return x * by + plus + scaled.extra

    scaled.extra, keywords = 0.0, {"plus": normal(3)}
    bound = functools.partial(scaled, **keywords)

    def change(k):
        scaled.__defaults__, scaled.extra = (k / 3,), float(k)
        bound.keywords["plus"] = normal(3, seed=k)

    return bound, change


@reader
def a_function_is_swapped():
    model = types.SimpleNamespace(activation=abs, other=abs)
    choices = [abs, lambda x: x * x, lambda x: -x]

    def change(k):
        model.activation = choices[k % 3]

    return lambda x: model.activation(x) + (model.activation is model.other), change


@reader
def two_objects_become_one():
    class Token:
        pass

    pair = [Token(), Token()]
    return lambda x: x * (2 if pair[0] is pair[1] else 3), lambda k: pair.__setitem__(1, pair[0] if k % 2 else Token())


@reader
def objects_made_inside():
    @dataclasses.dataclass(frozen=True)
    class Moments:
        mean: typing.Any

        def scaled(self):
            return self.mean * GAIN

    class Pair(typing.NamedTuple):
        low: typing.Any
        high: typing.Any

    return lambda x: Pair(Moments(x).scaled(), math.pi).low + np.arange(3, dtype=x.dtype), lambda k: globals().update(
        GAIN=k
    )


@reader
def enums_imports_and_the_environment():
    mode, settings = enum.Enum("Mode", ["ADD", "SUBTRACT"]), types.ModuleType("a_user_s_settings")
    settings.mode, sys.modules[settings.__name__] = mode.ADD, settings

    def function(x):
        import a_user_s_settings

        amount = float(os.environ.get("A_USER_S_AMOUNT", 1))
        return x + amount if a_user_s_settings.mode is mode.ADD else x - amount

    def change(k):
        settings.mode, os.environ["A_USER_S_AMOUNT"] = list(mode)[k % 2], str(k)

    return function, change


@reader
def what_would_cost_the_fast_path_is_not_reached():
    rng, log, flags = np.random.default_rng(0), logging.getLogger("a user"), {"debug": False, "gain": 1.0}
    log.debug("so that its level is cached")

    @contextlib.contextmanager
    def scope():
        yield flags["gain"]

    def function(x):
        log.debug("called")
        if flags["debug"]:
            print(rng.random())
        with scope() as gain:
            return x * gain

    return function, lambda k: flags.update(gain=k / 3)


@pytest.mark.parametrize("make", READERS, ids=lambda make: make.__name__)
def test_what_is_only_read_is_guarded(make, monkeypatch):
    monkeypatch.setenv("A_USER_S_AMOUNT", "1")
    function, change = make()
    compiled, traces, trace = fw.jit(function), [], invoking.in_sandbox
    monkeypatch.setattr(invoking, "in_sandbox", lambda *args: traces.append(1) or trace(*args))
    for k in range(1, 6):
        x = normal(3, seed=k)
        assert_agree(compiled(x), function(x))
        before = len(traces)
        assert_agree(compiled(-x), function(-x))
        assert len(traces) == before and not is_retraced(compiled, x)
        change(k)


# Each of these takes a compiler, and gives what it saw over several calls.
PROGRAMS = []
program = collected(PROGRAMS)


def calls(function, count=4):
    return [copy.deepcopy(function(normal(3, seed=seed))) for seed in range(count)]


@program
def an_optimizer_counts_its_steps(jit):
    class Adam:
        def __init__(self):
            self.t, self.m, self.v = 0, np.zeros(3, np.float32), None

        def step(self, p, g):
            self.t += 1
            self.m[...] = 0.9 * self.m + 0.1 * g
            self.v = g * g if self.v is None else 0.99 * self.v + 0.01 * g * g
            p -= self.m / (1 - 0.9**self.t) / (self.v**0.5 + math.sqrt(self.t))

    optimizer, p = Adam(), normal(3)
    step, m = jit(optimizer.step), optimizer.m
    calls(lambda g: step(p, g), 6)
    assert optimizer.m is m and type(optimizer.t) is int and type(optimizer.v) is np.ndarray
    return p, optimizer.t, m, optimizer.v


@program
def globals_cells_and_class_attributes_count(jit):
    class Counter:
        count = 0

    steps = 0
    globals().update(CALLS=0)

    def function(x):
        global CALLS
        nonlocal steps
        CALLS, steps, function.calls = CALLS + 1, steps + 2, getattr(function, "calls", 0) + 3
        Counter.count += 4
        return x * CALLS + steps - function.calls * Counter.count

    return calls(jit(function)), CALLS, steps, function.calls, Counter.count


@program
def random_numbers_are_fresh(jit):
    rng, other, ticks = np.random.default_rng(0), random.Random(1), itertools.count()
    np.random.seed(2)
    functions = [
        lambda x: x + rng.standard_normal(3),
        lambda x: x * other.random(),
        lambda x: x * np.random.rand(),
        lambda x: x[other.randrange(3)] * next(ticks),
    ]
    return [calls(jit(function)) for function in functions]


@program
def pytorch_s_random_numbers_are_fresh(jit):
    dropout = nn.Dropout(0.5)
    functions = [
        lambda x: x + torch.randn(9),
        lambda x: x * torch.empty(9).uniform_(),
        lambda x: x * dropout(torch.ones(9)),
    ]
    return [[compiled(torch.ones(9)) for _ in range(3)] for compiled in map(jit, functions)]


@program
def a_generator_shares_state_with_the_function(jit):
    state = {"w": normal(3), "t": 0, "step": 1}

    def ticker():
        while True:
            state["t"] += state["step"]
            yield

    ticks = ticker()

    def function(x):
        state["step"] *= 2
        next(ticks)
        return x * state["w"] * state["t"]

    return calls(jit(function))


@program
def a_cache_is_written_at_a_moving_position(jit):
    cache = types.SimpleNamespace(keys=np.zeros((6, 3), np.float32), position=0)

    def decode(k):
        cache.keys[cache.position] = k
        cache.position += 1
        return cache.keys[: cache.position].sum(0)

    return calls(jit(decode), 6), cache.keys


@program
def stored_results_become_real(jit):
    @dataclasses.dataclass
    class Record:
        value: typing.Any

    history, window, box = [1.0] * 1500, collections.deque(maxlen=2), types.SimpleNamespace()

    def function(x):
        y = x * history[0]
        history.append(y.sum())
        window.append((y, {"rows": x.shape[0]}))
        box.record, box.given = Record(-y), x
        return y

    compiled, x = jit(function), normal(3)
    results = [*calls(compiled), compiled(x)]
    assert box.given is x and window[-1][0] is results[-1] and type(history[-1]) is np.float32
    return results, history[1499:], list(window), box.record.value


@program
def a_stored_view_stays_a_view(jit):
    box, x = types.SimpleNamespace(), normal(4, 6)

    def function(x):
        box.whole = x * 2
        box.part, box.of_argument = box.whole.T[::-2, 1:], x[1]

    jit(function)(x)
    box.part += 1
    box.of_argument *= 3
    return x, box.whole, box.part


@program
def containers_among_the_arguments_are_changed(jit):
    def function(x, log, state):
        log.append(x + len(log))
        state["total"] = state.pop("total", 0) + x
        state["steps"] += 1

    compiled, log, state = jit(function), [], {"steps": 0}
    calls(lambda x: compiled(x, log, state))
    return log, state["total"], state["steps"]


@program
def a_table_is_made_at_the_first_call(jit):
    class Rotary:
        table = None

        @functools.cached_property
        def scale(self):
            return 0.5

        def __call__(self, x):
            if self.table is None:
                self.table = np.arange(3, dtype=np.float32)
            return x * self.table * self.scale

    compiled = jit(Rotary())
    found = calls(compiled)
    assert jit is plain or not is_retraced(compiled, normal(3))
    return found


@program
def a_real_array_changes_after_its_use(jit):
    def function(x):
        step, total = np.zeros(3, np.float32), x
        for _ in range(3):
            step += 1
            total = total * step
        return total, step

    return calls(jit(function))


@program
def aliases_in_a_function_that_counts(jit):
    weights, seen = normal(3), []

    def function(a, b):
        seen.append(a is b)
        a += 1
        return b * weights

    compiled, x = jit(function), normal(3, seed=1)
    return [compiled(*pair) for pair in [(x, x), (x, x[:]), (weights, x), (x, -x)]], x, weights, seen


@program
def equal_static_arguments_differ(jit):
    @dataclasses.dataclass(frozen=True)
    class Scale:
        by: float
        unseen: float = dataclasses.field(default=1, compare=False)

    scaled = jit(lambda x, s, others: x * s.by * s.unseen * min(others), static=["s", "others"])
    cases = [(Scale(2), {1}), (Scale(2.0), {1}), (Scale(2, 3), {1}), (Scale(2), {1.0})]
    return [scaled(np.int8([100]), scale, frozenset(others)) for scale, others in cases]


@program
def the_user_s_own_error_leaves_plain_changes(jit):
    state = types.SimpleNamespace(tries=0, weight=normal(3))

    def function(x):
        state.tries += 1
        raise KeyError(x.shape * state.weight.ndim)

    with pytest.raises(KeyError):
        jit(function)(normal(3))
    return state.tries, state.weight


@pytest.mark.parametrize("make", PROGRAMS, ids=lambda make: make.__name__)
def test_side_effects_happen_on_every_call(make):
    assert_means_the_same(make)


def test_nothing_is_planned_again_for_new_numbers_or_arrays(plans):
    rng, history = np.random.default_rng(0), []
    state = types.SimpleNamespace(t=0, cache=np.zeros((40, 3), np.float32))

    def step(x):
        state.t += 1
        state.cache[state.t] = x * (1 - 0.9**state.t) + 0.1 + rng.standard_normal(3, np.float32)
        history.append(state.cache[state.t - 1] ** 2 / state.t)

    compiled = fw.jit(step)
    calls(compiled, 20)
    assert len(plans) == 1 and len(history) == state.t == 20


def test_a_number_that_changes_becomes_an_input(plans, tmp_path, monkeypatch):
    settings, x = {"rate": 1.0}, normal(3)
    compiled = fw.jit(lambda x, by: x * settings["rate"] * by)
    for rate in np.linspace(0.1, 0.9, 9).tolist():
        settings["rate"] = rate
        assert_same(compiled(x, 3), x * rate * 3)
    assert len(plans) == 2 and not is_retraced(compiled, x, 3)
    monkeypatch.undo()
    compiled.plan(x, 3).save(tmp_path / "plan")
    settings["rate"] = 5.0
    assert_same(fw.load(tmp_path / "plan")(x, 2), x * 0.9 * 2)


def test_the_plan_says_what_costs_the_fast_path(tmp_path):
    rng, history, state, x = np.random.default_rng(0), [0.0] * 2000, types.SimpleNamespace(steps=0), normal(3)

    def counts(x):
        state.steps += 1
        return x * state.steps

    reasons = [
        (lambda x: x * rng.random(), r"test_outside_values.py:\d+: .* it uses `rng.random`"),
        (lambda x: x * history[-1], "it reads `history`, which has more than 1024 items"),
        (counts, "it changes `state.steps`"),
    ]
    for function, reason in reasons:
        with pytest.raises(fw.ArgumentError, match=reason):
            fw.jit(function).plan(x).save(tmp_path / "plan")
        assert re.search(reason, str(fw.jit(function).plan(x)))
    assert fw.check(counts, x).ran_plain and state.steps == 0 and not list(tmp_path.iterdir())


def test_an_array_made_inside_starts_afresh_on_every_call():
    def function(x):
        total = fw.asarray(np.ones(3, np.float32))
        total += x
        return total

    assert_agree(calls(fw.jit(function)), calls(lambda x: x + 1))


def test_other_threads_see_real_arrays_while_a_guarded_function_is_traced(monkeypatch):
    model, seen, multiply = types.SimpleNamespace(weight=normal(3)), [], fw.Array.__mul__

    def look(a, b):
        thread = threading.Thread(target=lambda: seen.append(type(model.weight)))
        thread.start()
        thread.join()
        return multiply(a, b)

    monkeypatch.setattr(fw.Array, "__mul__", look)
    fw.jit(lambda x: x * model.weight)(normal(3))
    assert seen == [np.ndarray]


def test_threads_take_turns_in_a_function_that_counts():
    state = types.SimpleNamespace(steps=0, total=np.zeros(3, np.float32))

    @fw.jit
    def add(x):
        state.steps += 1
        state.total = state.total + x * state.steps

    threads = [threading.Thread(target=lambda: [add(np.ones(3, np.float32)) for _ in range(5)]) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert state.steps == 20 and state.total.tolist() == [210] * 3


def test_check_compares_with_the_plain_function(monkeypatch):
    def function(v):
        first = v[0]
        v[0] = 5
        return fw.exp(v * first)

    x = normal(3)
    assert fw.check(function, x).ran_plain and not fw.check(lambda v: v * random.random(), x).ran_plain
    monkeypatch.setattr("fusewright.ops.libraries.numpy._as_scalar", lambda x: x)  # a fault in tracing
    with pytest.raises(fw.MismatchError, match=r"result 0 is .* but the plain function's is"):
        fw.check(function, x)
    assert_same(x, normal(3))
