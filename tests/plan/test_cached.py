"""Plans in the disk cache's encoding."""

import dataclasses
import json
import zlib

import numpy as np
import pytest

import fusewright as fw
from fusewright.plan.saved import cached
from tests.support import cuda_plan, normal

HEADS = [normal(2, 4, 256, 64, dtype=np.float16)] * 3
SQUARE, ROW = normal(512, 512, dtype=np.float16), normal(1, 512, dtype=np.float16)
CALLS = {
    "a matmul with tensor maps": (lambda a, b: fw.gelu(a @ b), SQUARE, SQUARE),
    "early loads": (lambda x, w: fw.rms_norm(fw.silu(x @ w)) @ w, ROW, SQUARE),
    "attention with a reporter": (lambda q, k, v, b, i: fw.attention(q, k, v, score_mod=lambda s, *x: s + b[i[x[3]]]),
                                  *HEADS, normal(9), np.zeros(256, np.int64)),
    "scratch memory": (lambda x: (fw.cumulative_sum(x), fw.sort(x), fw.sum(x)), normal(1 << 20)),
    "numbers": (lambda x, n, scale: x[:n] * scale, normal(100), 7, 0.5),
}  # fmt: skip


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_gpu_s_plan_is_read_as_it_was_written(call):
    plan = cuda_plan(*call)
    kernels, old = [dataclasses.replace(x, _schedule=None, _computed=()) for x in plan.kernels], plan._executable
    read, new = cached.loads(cached.dumps((kernels, old)))
    assert list(map(vars, read)) == list(map(vars, kernels))
    assert dataclasses.replace(new, guards=old.guards) == old
    assert (new.guards.steps, new.guards.hints) == (old.guards.steps, old.guards.hints)


@pytest.mark.parametrize(
    "name", [["os", "system"], ["fusewright.system.cache", "Path"], ["fusewright.system.cache", "trim"]]
)
def test_an_entry_can_name_only_our_records(name):
    document = json.loads(zlib.decompress(cached.dumps(None))) | {"content": {"record": [{"class": name}, "0"]}}
    with pytest.raises(cached.Unreadable):
        cached.loads(zlib.compress(json.dumps(document).encode()))
