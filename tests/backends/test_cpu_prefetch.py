"""Which block a CPU kernel prefetches for."""

from types import SimpleNamespace

import pytest

from fusewright.backends.cpu.passes.prefetch import _next_block
from fusewright.ir import index as ix
from fusewright.schedule.nest import BLOCKS

N = ix.symbol("n")


@pytest.mark.parametrize(("extent", "x", "want"), [(N, 2, (3, 7)), (N, 4, (0, 8)), (N + 1, 2, (3, 7))])
def test_the_fastest_axis_carries_into_the_next_and_its_extent_may_be_a_sum(extent, x, want):
    at = {BLOCKS["block.x"]: x, BLOCKS["block.y"]: 7}
    following = _next_block(SimpleNamespace(parallel={"block.x": extent, "block.y": 9}))
    assert tuple(ix.evaluate(following.get(name, old), at | {"n": 5}) for name, old in at.items()) == want
