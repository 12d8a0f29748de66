"""Random fusions under random scheduling steps. Each is refused, or must give the right answer.

Run this file for a long sweep; it prints how many were refused, and what the accepted ones covered.
"""

import argparse
import collections
import contextlib
import faulthandler
import functools
import itertools
import math
import multiprocessing
import os
import random
import re
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import fusewright as fw
from tests import programs
from tests.support import assert_same, bfloat16, to_device, to_host

LENGTHS = [2, 3, 4, 5, 7, 8, 12, 16, 24, 31, 32, 33, 48, 64, 100, 130, 256]
FACTORS = [1, 2, 2, 3, 4, 4, 5, 8, 8, 16, 32, 32, 48, 64, 128]
THREADS, BLOCKS = ["thread.x", "thread.y", "thread.z"], ["block.x", "block.y", "block.z"]
_MOST_ELEMENTS = 3000
_HANG_SECONDS = 300


def _step(rng, pool, floats, stays):
    """A function of a namespace and the values so far. `pool` has NumPy's, from which the choices are made.

    With `stays`, it keeps the first input's shape, and tends to read that input at other places.
    """
    i = rng.choice([at for at in [*range(len(pool)), *[len(pool) - 1] * 4] if pool[at].ndim])
    i = (len(pool) - 1 if len(pool) > 4 else 0) if stays else i
    x, axis = pool[i], rng.choice([-1, rng.randrange(pool[i].ndim)])
    j = rng.choice([at for at, y in enumerate(pool) if programs.fits(x, y) and (x + y).size <= 2 * _MOST_ELEMENTS])
    axes = rng.choice([axis, axis, axis, None, tuple({axis % x.ndim, rng.randrange(x.ndim)})])
    keep, order = rng.random() < 0.6, rng.sample(range(x.ndim), x.ndim)
    name, extreme = rng.choice(["add", "subtract", "multiply", "maximum"]), rng.choice(["max", "min"])
    key = (slice(None),) * (axis % x.ndim) + (rng.choice([*np.s_[1:, ::2, ::-1, :1, 0]]), ...)
    common = [
        lambda xp, p: getattr(xp, name)(p[i], p[j]),
        lambda xp, p: xp.sum(p[i], axis=axes, keepdims=keep, dtype=p[i].dtype),
        lambda xp, p: p[i] - xp.sum(p[i], axis=axes, keepdims=True, dtype=p[i].dtype),
    ]
    rare = [
        lambda xp, p: getattr(xp, extreme)(p[i], axis=axes, keepdims=keep),
        lambda xp, p: xp.permute_dims(p[i], order),
        lambda xp, p: p[i][key] if x.shape[axis] > 2 else -p[i],
        lambda xp, p: xp.broadcast_arrays(p[j], p[i])[0],
        lambda xp, p: xp.reshape(p[i], (p[i].shape[0], -1) if keep else (-1,)),
        lambda xp, p: xp.concat([p[i], -p[i]], axis=axis) if x.size < _MOST_ELEMENTS else abs(p[i]),
        lambda xp, p: xp.take_along_axis(p[i], xp.argmax(p[i], axis=axis, keepdims=True), axis=axis),
    ]
    if stays:
        k, first = rng.choice([0, i]), (slice(None),) * (axis % x.ndim) + (slice(1),)
        rare = [
            lambda xp, p: p[i] + xp.flip(p[k], axis=axis),
            lambda xp, p: p[i] - p[k][first],
            lambda xp, p: p[i] + xp.roll(p[k], 1, axis=axis),
            lambda xp, p: p[i] * (p[2] * p[2] if keep else -p[3]),
        ]
        return rng.choice([common[0], common[2], common[2], *rare])
    if floats:  # NumPy only supplies the shapes here
        rare += [
            lambda xp, p: p[i] if xp is np else xp.softmax(p[i], axes),
            lambda xp, p: p[i] if xp is np else xp.tanh(p[i]),
            lambda xp, p: (
                p[i].sum(axes, keepdims=keep) if xp is np else xp.add(*xp.var_mean(p[i], axes, keepdims=keep))
            ),
        ]
    else:
        rare.append(lambda xp, p: p[i] // (p[j] | 1) if keep else p[i] % (p[j] | 1))
    return rng.choice(common * 3 + rare)


class Case:
    """A fusion, with two sets of arguments and NumPy's results for them. Floats are left to `fw.check`."""

    def __init__(self, rng):
        self.dtype = rng.choice([np.int32, np.int32, np.int8, np.int16, np.int64, np.float32, bfloat16, np.float64])
        self.floats, rank = np.dtype(self.dtype).kind != "i", rng.choice([1, 2, 2, 2, 3])
        while math.prod(shape := rng.choices(LENGTHS, k=rank)) > _MOST_ELEMENTS:
            pass
        self.layouts = rng.choice([[0, 3, 6, 9], rng.sample(range(10**4), 4)])
        open_lengths = {length: rng.choice([1, 3, length + 1, 2 * length]) for length in shape if rng.random() < 0.6}
        self.shapes = [shape, [open_lengths.get(length, length) for length in shape]]
        pool, self.steps = self.arguments(shape), []
        self.fusion = fw.Fusion()
        self.values = [self.fusion.input([None if n in open_lengths else n for n in x.shape], x.dtype) for x in pool]
        stays = rng.random() < 0.4
        for _ in range(rng.randint(1, 3 if stays else 5)):
            self.steps.append(_step(rng, pool, self.floats, stays))
            pool.append(np.asarray(self.steps[-1](np, pool)))
            self.values.append(self.steps[-1](fw, self.values))
        self.outputs = dict.fromkeys([len(pool) - 1, *rng.choices(range(4, len(pool)), k=rng.choice([0, 0, 1, 2]))])
        for into, output in enumerate(self.outputs):
            if into < 2 and pool[output].shape == tuple(shape) and rng.random() < 0.3 + 0.3 * stays:
                with contextlib.suppress(fw.ShapeError):  # equal only this time, as a square's transpose is
                    self.fusion.output(self.values[output], into=self.values[into])
                    self.outputs[output] = into
                    continue
            self.fusion.output(self.values[output])

    def arguments(self, shape):
        return programs.inputs(shape, self.dtype, self.layouts)

    def oracle(self, *arguments):
        pool = list(arguments)
        for step in self.steps:
            pool.append(np.array(step(np, pool)))
        for output, into in self.outputs.items():
            if into is not None:
                arguments[into][...] = pool[output]
        return [pool[output] for output in self.outputs]


class Scheduler:
    """Takes steps that tend to fit together, and some at random. A refused step is counted, and skipped."""

    def __init__(self, seed, counts):
        self.seed, self.counts = seed, counts

    def __call__(self, s):
        rng = self.rng = random.Random(self.seed)
        names = [
            name for node, name in s._draft.fusion.names.items() for _ in range(len(node.shape) or rng.random() < 0.3)
        ]
        stages, kept = [*s.outputs, *s.reductions], []
        for name in dict.fromkeys(rng.sample(names, min(len(names), rng.choice([0, 1, 1, 2, 3, 6])))):
            memory = rng.choice([*[None] * 6, "shared", "shared", "shared", "registers"])
            kept += filter(None, [self.attempt(lambda: s[name].cache(memory))])  # noqa: B023
        if not stages:
            return
        model = max(stages, key=lambda stage: len(stage.extents) + rng.random() * 1.2 + (stage in s.reductions) / 2)
        binds_late = rng.random() < 0.2
        self.shape(model, binds=not binds_late)
        if rng.random() < 0.85:  # an output that is left out follows what it writes
            self.attempt(model.propagate, None if rng.random() < 0.7 else [*s.reductions, *kept, s.outputs[0]])
        for stage in rng.sample(stages + kept, rng.choice([0, 0, 0, 1])):  # loops that its neighbours lack
            for loop in range(len(stage.extents)):
                self.attempt(stage.parallelize, loop, "serial") if rng.random() < 0.7 else None
            self.shape(stage, binds=True)
        for stage in list(s.reductions) * rng.choice([0, 1, 1, 2]):
            loops = [at for at, loop in enumerate(stage._core.nest.loops) if loop.kind == "reduction"]
            if loops and (partial := self.attempt(stage.rfactor, rng.sample(loops, rng.randint(1, len(loops))))):
                stages.append(partial)
                self.bind(rng.choice([partial, stage]), chance=0.3)
                self.attempt(partial.compute_at, stage, self.loop(stage)) if rng.random() < 0.3 else None
        for stage in rng.sample([*kept, *s.reductions], len(kept) + len(s.reductions)):
            if rng.random() < 0.5:
                consumer = rng.choice([model, *s.outputs, rng.choice(stages + kept)])
                self.attempt(stage.compute_at, consumer, self.loop(consumer))
        if rng.random() < 0.25:  # rows that start early
            loop, factor = rng.choice([-1, -1, self.loop(model)]), rng.choice([2, 4, 8])
            for stage in (stage for stage in stages + kept if rng.random() < 0.8 and stage.extents):
                bound = stage._core.nest.loops[loop].binding if loop < len(stage.extents) else "serial"
                for step in [
                    (stage.parallelize, loop, "serial"),
                    (stage.align, loop, factor),
                    (stage.parallelize, loop, bound),
                ]:
                    self.attempt(*step)
        if rng.random() < 0.35:  # side by side in the loops of the last of them
            order = [stage.name for stage in s._draft.stages]
            present = [stage for stage in dict.fromkeys(stages + kept) if stage.name in order]
            chosen = sorted(rng.sample(present, rng.randint(1, len(present))), key=lambda x: order.index(x.name))
            loop = rng.choice([0, 1, self.loop(chosen[-1])])
            for stage in chosen[:-1]:
                self.attempt(stage.compute_with, chosen[-1], loop)
        if binds_late:
            self.shape(model, binds=True)
            self.attempt(model.propagate)
        for _ in range(rng.choice([0, 0, 1, 3, 8])):
            stage = rng.choice(stages + kept)
            other, kind = rng.choice(stages + kept), rng.random()
            if kind < 0.7:
                self.reshape(stage) if kind < 0.4 else self.bind(stage, chance=0.3)
            elif kind < 0.9:
                self.attempt(stage.compute_at, other, self.loop(other))
            else:
                self.attempt(stage.propagate, [other]) if kind < 0.95 else self.attempt(
                    stage.rfactor, [self.loop(stage)]
                )
        for _ in range(3):
            self.mend(s, stages + kept)

    def mend(self, s, stages):
        """Take one of the ways out that a refusal offers."""
        rng, refusal = self.rng, str(s).rpartition("not ready to compile")[2]
        if found := re.search(r'"(\S+)" .* unknown size.* of loop (\d+)', refusal):
            stage, loop = s[found[1]], int(found[2])
            if rng.random() < 0.7 and any(
                self.attempt(stage.compute_at, x, loop) for x in rng.sample(stages, len(stages))
            ):
                return
            if not (rng.random() < 0.5 and self.attempt(stage.parallelize, loop, rng.choice(BLOCKS))):
                self.attempt(stage.bound, loop, rng.choice([16, 33, 64, 260]))
        elif "overwritten" in refusal:
            stage = s.inputs[0].cache()
            self.attempt(stage.compute_at, s.outputs[-1], rng.choice([0, 0, 1, self.loop(s.outputs[-1])]))

    def attempt(self, primitive, *args, **options):
        self.counts["steps taken"] += 1
        try:
            return primitive(*args, **options)
        except fw.ScheduleError:
            self.counts["steps refused"] += 1
            return None

    def loop(self, stage):
        return self.rng.choice([-1, *(self.rng.randrange(len(stage.extents) or 1) for _ in range(2))])

    def reshape(self, stage):
        rng, loop, count = self.rng, self.loop(stage), len(stage.extents)
        options = [
            *[lambda: stage.split(loop, rng.choice(FACTORS))] * 5,
            lambda: stage.split(loop, rng.choice([2, 3, 4, 8]), inner=False),
            *[lambda: stage.merge(rng.randrange(max(1, count - 1)))] * 2,
            lambda: stage.reorder(rng.sample(range(count), rng.randint(0, count))),
            lambda: stage.bound(loop, rng.choice([4, 16, 33, 64, 300])),
        ]
        self.attempt(rng.choice(options))

    def tile(self, stage):
        """The usual nest of a GPU kernel, with any part left out."""
        rng, loops = self.rng, stage._core.nest.loops
        reducing = [at for at, loop in enumerate(loops) if loop.kind == "reduction"]
        self.attempt(stage.reorder, reducing) if rng.random() < 0.7 else None
        self.attempt(stage.merge, -2) if rng.random() < 0.3 else None
        self.attempt(stage.bound, -1, rng.choice([256, 300, 512])) if rng.random() < 0.4 else None
        parts = {"vector": [2, 4, 4, 8], "thread.x": [4, 8, 24, 32, 32, 64, 320], "cluster": [2, 3], "unroll": [2, 3]}
        bindings = [binding for binding in parts if rng.random() < (0.2 if binding in ("cluster", "unroll") else 0.75)]
        for position, binding in enumerate(bindings):
            self.attempt(stage.split, -1 - position, rng.choice(parts[binding]))
        for position, binding in enumerate(bindings):
            self.attempt(stage.parallelize, -1 - position, binding)
        for binding in rng.sample(
            ["thread.y", "thread.z", "serial", "serial", "unroll"], rng.randint(0, 2) * (len(loops) > 1)
        ):
            self.attempt(stage.split, 0, rng.choice([2, 3]))
            self.attempt(stage.parallelize, 1, binding)

    def shape(self, stage, binds):
        if binds and self.rng.random() < 0.55:
            self.tile(stage)
            return self.bind(stage, chance=0.75, static=False)
        for _ in range(self.rng.randint(0, 4)):
            self.reshape(stage)
        return self.bind(stage, chance=0.85 * binds)

    def bind(self, stage, chance, static=True):
        rng, loops = self.rng, stage._core.nest.loops
        free = [binding for binding in (*THREADS, *BLOCKS, "cluster") if all(x.binding != binding for x in loops)]
        for position, loop in reversed(list(enumerate(loops))):
            options = [] if loop.kind == "reduction" and rng.random() < 0.97 else BLOCKS
            if isinstance(loop.extent, int) and static:
                options = [*options[:1], *THREADS, "thread.x", "thread.x", "unroll", "serial"]
                options += ["cluster"] * 2 * (loop.extent <= 8) + ["vector"] * 6 * (position == len(loops) - 1)
            options = [binding for binding in options if binding in (*free, "unroll", "serial", "vector")]
            if options and loop.binding == "serial" and rng.random() < chance:
                binding = rng.choice(options)
                if self.attempt(stage.parallelize, position, binding) and binding in free:
                    free.remove(binding)


FEATURES = {
    "shuffles": r"= fw_shuffle\(",
    "a tensor in shared memory": r"_cache\d+ = fw_shared",
    "a cluster's shared memory": r"fw_remote\(\w+\d",
    "wide accesses": r"fw_(load|store)<\d",
    "Welford": r"\b(welford|moments)_acc\d",
    "a wider total": r"_running",
}


def _features(plan):
    source, schedule = "".join(kernel.source for kernel in plan.kernels), plan.kernels[-1].schedule
    yield from (name for name, pattern in FEATURES.items() if re.search(pattern, source))
    yield from (name for name in ("compute_at", "rfactor") if f".{name}(" in schedule)
    yield from ["several kernels"] * (len(plan.kernels) > 1) + ["writes in place"] * bool(plan._graph.writes)


def _compare(device, function, arguments, oracle):
    """With no oracle, against the reference. Returns the plan."""
    ours = [to_device(x, device) for x in arguments()]
    if oracle is None:
        fw.check(function, *ours)
    else:
        got, theirs = function(*ours), arguments()
        want = oracle(*theirs)
        for a, b in zip([*(got if isinstance(got, tuple | list) else [got]), *ours], want + theirs, strict=True):
            assert_same(to_host(a), b)
    return function.plan(*ours)


def _on_a_fusion(rng, scheduler, device):
    case = Case(rng)
    scheduler(s := fw.Schedule(case.fusion))
    try:
        function = s.compile(device)
    except fw.ScheduleError as refusal:
        for name in re.findall(r'(?:store|reduction|value) "(\S+)"', str(refusal)):
            s[name]
        raise
    for shape in case.shapes:
        yield _compare(device, function, functools.partial(case.arguments, shape), None if case.floats else case.oracle)


def _on_a_function(rng, scheduler, device):
    """These have gathers, assignments and views that a fusion's cases lack."""
    steps = [(rng.choice(programs.EXACT_STEPS), rng.sample(range(10**4), 7)) for _ in range(rng.randint(1, 4))]
    program, layouts = programs.Program(steps, [0]), rng.choice([[0, 3, 6, 9], rng.sample(range(10**4), 4)])
    shape = rng.choices(LENGTHS[:-4], k=2)
    function = fw.jit(program.function(fw), schedule=scheduler)
    yield _compare(device, function, lambda: programs.inputs(shape, np.int32, layouts), program.function(np))


def attempt(seed, device):
    """Counts of what happened. Raises if the result is wrong, or if anything but a refusal stops it."""
    rng, counts = random.Random(seed), collections.Counter()
    calls = (_on_a_function if rng.random() < 0.2 else _on_a_fusion)(rng, Scheduler(seed, counts), device)
    plans = []
    try:
        plans.extend(calls)
    except fw.ScheduleError as refusal:
        assert "has no tensor" not in str(refusal), "a refusal named a stage that the schedule lacks"
        counts["refused"] += not plans
        counts[f"refusal: {_rule(str(refusal))}"] += not plans
    except fw.ShapeError:  # the second call's lengths may not suit a slice
        if not plans:
            raise
    if plans and plans[0].kernels:
        counts.update(["accepted", *(f"with {feature}" for feature in _features(plans[0]))])
        counts["calls checked"] += len(plans)
    return +counts


def _rule(message):
    rules = (
        "unknown size|blocks cannot wait|another|is computed in|overwritten|same array|threads|shared memory|private"
    )
    found = re.search(f"{rules}|unroll|bound|Split both|innermost|one index|scatter|is finished", message)
    return found[0] if found else message


def _watched(seed, devices):
    """In a worker. A hang or a crash ends the process, and so the sweep; the stack that it prints names the seed."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    try:
        return eval(compile(f"[attempt({seed}, device) for device in {devices}][0]", f"<seed {seed}>", "eval"))
    except Exception:
        print(f"seed {seed} failed:\n{traceback.format_exc(limit=-3)[:1500]}", flush=True)
        return collections.Counter(["FAILED"])
    finally:
        faulthandler.cancel_dump_traceback_later()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="+", choices=["emulator", "cpu", "cuda"], help="the counts are the first's")
    parser.add_argument("--accepted", type=int, default=5000, help="go on until so many schedules have been accepted")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    counts, seeds, workers = collections.Counter(), itertools.count(options.seed * 10**6), os.cpu_count()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        while (missing := options.accepted - counts["accepted"]) > 0 and counts["FAILED"] < 20:
            batch = list(itertools.islice(seeds, min(missing, 100 * workers)))
            counts = sum(pool.map(functools.partial(_watched, devices=options.devices), batch), counts)
            print(f"{counts['accepted']} accepted, {counts['refused']} refused, {counts['FAILED']} failed", flush=True)
    print(*(f"{count:7} {name}" for name, count in sorted(counts.items())), sep="\n")
    sys.exit(counts["FAILED"] > 0)


if __name__ == "__main__":
    main()
