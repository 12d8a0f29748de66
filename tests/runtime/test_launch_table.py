"""A launch table's placement of memory, on random programs whose steps are followed here."""

import itertools
import random

import pytest

from fusewright.backends.commands import Command
from fusewright.ir import dtypes as dt
from fusewright.runtime import launch_table as tables

SIZES = [0, 24, 1000, 1 << 20, 3 << 20, 3 << 20, 5 << 20]


def one_launch(inputs, size):
    program = tables.BoundProgram([], [], [], {}, None, {})
    program.inputs, program.outputs = [f"in{at}" for at in range(inputs)], ["out"]
    allocation = tables.Allocation((size,), (1,), dt.uint8)
    program.steps = [tables._Allocate("out", allocation, size), tables._Run(Command(), [*program.inputs, "out"])]
    return program


@pytest.mark.parametrize("seed", range(20))
def test_live_values_never_share_memory_and_the_peak_does_not_grow(seed):
    rng, builder = random.Random(seed), tables.TableBuilder(3)
    values, sizes, launches = list(builder.inputs), [4 << 20] * 3, []
    for _ in range(60):
        read = rng.sample(range(max(len(values) - 8, 0), len(values)), 2)
        launches.append([*read, len(values)])
        sizes.append(rng.choice(SIZES))
        values += builder.add(one_launch(2, sizes[-1]), [values[at] for at in read])
    results = rng.sample(range(3, len(values)), 6)
    table = builder.finish([values[at] for at in results])
    ends = {at: n for n, used in enumerate(launches) for at in used} | dict.fromkeys(results, len(launches))

    words, slots, places = iter(table.steps), dict(enumerate(sizes[:3])), {}
    count = peak = needed = 0
    while kind := next(words):
        operand = next(words)
        if kind == tables._ALLOCATE:
            slots[operand] = table.allocations[operand].shape[0]
            peak = max(peak, sum(size for slot, size in slots.items() if slot != 3))  # the arena is slot 3
        elif kind == tables._FREE:
            del slots[operand]
        else:
            assert next(words) == 3
            for at in launches[count]:
                place = next(words), next(words)
                assert places.setdefault(at, place) == place
            live = [(*place, sizes[at]) for at, place in places.items() if ends[at] >= count]
            assert all(start + size <= slots[slot] for slot, start, size in live)
            assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in itertools.pairwise(sorted(live)))
            needed = max(needed, sum(sizes[at] for at in range(count + 4) if ends.get(at, -1) >= count))
            count += 1
    assert count == 60 and peak <= needed and slots[3] <= 8 << 20
    assert all(table.allocations[places[at][0]].shape == (sizes[at],) for at in results)
