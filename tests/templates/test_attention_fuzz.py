"""Random mixes of all of attention's features. The error is at most twice PyTorch's in the same dtype."""

import dataclasses
import random

import numpy as np
import pytest

from tests.support import bfloat16
from tests.templates.attention_support import MASK_MODS, SCORE_MODS, Case, assert_accurate


def random_case(seed, longest):
    pick = random.Random(seed)

    def sometimes(chance, *choices, otherwise=None):
        return pick.choice(choices) if pick.random() < chance else otherwise

    def length(most):
        return min(
            most,
            pick.choice([pick.randint(1, most), pick.randint(1, most), 64 * pick.randint(1, 4) + pick.randint(-1, 1)]),
        )

    batch, shared, group = pick.randint(1, 3), pick.randint(1, 2), pick.choice([1, 1, 2, 3, 4])
    queries, keys = sometimes(0.25, 1, 1, 2, 5, 16) or max(17, length(longest)), max(20, length(2 * longest))
    keys += -keys % sometimes(0.4, 16, otherwise=1)
    size = pick.choice([8, 16, 20, 32, 40, 64, 64, 72, 96, 128, 128, 160, 192, 256])
    ragged, page = sometimes(0.25, "q", "k", "qk", "qk", otherwise=""), sometimes(0.25, 1, 7, 16, 48, 128, otherwise=0)
    ragged = ragged.replace("k", "") if page else ragged
    lengths = [
        (most, *(sometimes(0.8, length(most), otherwise=0) for _ in range(batch - 1)))
        if name in ragged or pick.random() < 0.3
        else None
        for name, most in (("q", queries), ("k", keys))
    ]
    score_mod, bias = sometimes(0.3, *SCORE_MODS), sometimes(0.3, (0, 1, 2, 3), (2, 3), (1, 2, 3), (0, 3), (0, 2, 3))
    return Case(
        batch=batch,
        heads=(shared * group, shared, sometimes(0.15, 1, shared * group, otherwise=shared)),
        queries=queries,
        keys=keys,
        sizes=(size, sometimes(0.3, 7, 24, 64, 128, 256, otherwise=size)),
        dtype=pick.choice([bfloat16, bfloat16, np.float16, np.float16, np.float32]),
        causal=queries > 16 and pick.random() < 0.4,
        align=pick.choice(["top_left", "bottom_right"]),
        window=sometimes(0.25, 40, 130, (100, 10), (None, 30), (20, None)),
        scale=sometimes(0.2, 0.05, -0.1),
        score_mod=score_mod,
        mask_mod=sometimes(0.25, *MASK_MODS),
        block_mask=sometimes(0.15, "bool", "bits"),
        bias=bias,
        alibi=sometimes(0.15, "usual", "given"),
        sinks=pick.random() < 0.2,
        dropout=sometimes(0.15, 0.1, 0.5, otherwise=0.0),
        q_lengths=lengths[0],
        kv_lengths=lengths[1],
        ragged=ragged,
        page=page,
        layout=sometimes(0.3, "row padded", "row shifted", "row gapped", "column", otherwise="row"),
        tokens_first=pick.random() < 0.5,
        backward=not (ragged and (score_mod == "distance" or {2, 3} <= set(bias or ()))) and pick.random() < 0.8,
        seed=seed,
    )


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    metafunc.parametrize(
        "number", range(option("fuzz_seed") * 10**6, option("fuzz_seed") * 10**6 + option("examples") // 5)
    )


@pytest.mark.sampled(3)
def test_a_random_attention(machine, number):
    assert_accurate(random_case(10 * number + machine.share, 600 if machine == "cuda" else 150), machine)


@pytest.mark.sampled(3)
def test_a_random_decode_attention(machine, number):
    """Long enough for a warp to take several steps, and with groups that fill a tile in part or need several."""
    seed = 10 * number + machine.share
    case, pick = random_case(seed, 1500 if machine == "cuda" else 300), random.Random(-seed)
    queries, shared, group = pick.choice([1, 1, 1, 2, 3, 9, 16]), case.heads[1], pick.choice([1, 2, 3, 4, 7, 12, 20])
    lengths = case.q_lengths and (queries, *(pick.randint(0, queries) for _ in case.q_lengths[1:]))
    changes = {"heads": (shared * group, shared, shared), "ragged": case.ragged.replace("q", ""), "backward": False}
    assert_accurate(dataclasses.replace(case, queries=queries, q_lengths=lengths, causal=False, **changes), machine)
