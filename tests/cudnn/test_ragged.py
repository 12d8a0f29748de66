"""The sdpa nodes on ragged tensors, whose tokens the attention kernels read and write in place."""

import functools
import math
import random

import pytest
import torch

import fusewright as fw
from fusewright.backends.interface import backend
from tests.backends.test_cpu import before_a_hole
from tests.conftest import TARGETS
from tests.cudnn.support import E4M3, A, Raw, T, back, close, ints, moved, new_graph, randn, run, workspace
from tests.cudnn.test_attention import HALF, ROUGH, amax, attended, end_to_end, factors, places, to_e4m3, wanted
from tests.cudnn.test_gates import packed, sums, token_major

INPUTS = ("q", "k", "v"), ("q", "k", "v", "o", "dO", "stats")
OUTPUTS = ("o", "stats"), ("dQ", "dK", "dV")
OF_KEYS = {"k", "v", "dK", "dV"}
UNTOUCHED = 77.0


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)


class Step:
    """A forward and a backward graph, in which every tensor has offsets of its own."""

    def __init__(self, device, batch=3, heads=(4, 2, 2), longest=(150, 140), sizes=(32, 24), padded=(), **options):
        """`padded` names the tensors that are not ragged. An option may be an array, or a function of the graph."""
        self.device, self.padded, self.extras = device, padded, {}
        shapes = zip(heads, (*longest, longest[1]), (sizes[0], *sizes), strict=True)
        of_q, of_k, of_v = ((batch, *shape) for shape in shapes)
        of_o = (*of_q[:3], sizes[1])
        self.dims = {"q": of_q, "k": of_k, "v": of_v, "dO": of_o, "o": of_o, "stats": (*of_q[:3], 1)}
        self.dims |= {"dQ": of_q, "dK": of_k, "dV": of_v}
        self.graph = functools.cache(lambda is_backward: self._graph(is_backward, options))

    def _graph(self, is_backward, options):
        g, batch = new_graph(self.device, io=T.HALF), self.dims["q"][0]

        def declared(name, item):
            _, heads, length, size = dim = self.dims[name]
            item.set_name(name).set_dim(dim).set_stride([length * heads * size, size, heads * size, 1])
            if name not in self.padded:
                item.set_ragged_offset(g.tensor([batch + 1, 1, 1, 1], [1] * 4, T.INT64, name=f"{name} offsets"))
            return item.set_data_type(T.FLOAT if name == "stats" else T.HALF)

        def given(name, x):
            if isinstance(x, tuple):
                return tuple(given(f"{name} {at}", item) for at, item in enumerate(x))
            if not isinstance(x, torch.Tensor):
                return x
            self.extras[name] = x
            return g.tensor(x.shape, x.stride(), x.dtype, name=name)

        operands = [declared(name, g.tensor([1] * 4, [1] * 4)) for name in INPUTS[is_backward]]
        options = {name: given(name, x) for name, x in options.items()} | {"attn_scale": 0.25, "use_padding_mask": True}
        options |= {
            name: g.tensor([batch, 1, 1, 1], [1] * 4, T.INT32, name=name) for name in ("seq_len_q", "seq_len_kv")
        }
        found = (
            g.sdpa_backward(*operands, **options) if is_backward else g.sdpa(*operands, generate_stats=True, **options)
        )
        for name, item in zip(OUTPUTS[is_backward], found, strict=True):
            declared(name, item).set_output(True)
        g.build(A)
        return g

    def fill(self, of_q, of_k, gap=5):
        """Draws values and gaps. Rows outside the sequences are NaN in the inputs, and there is none after the last."""
        self.lengths = {name: of_k if name in OF_KEYS else of_q for name in self.dims}
        self.values = {name: randn(*self.dims[name], dtype=HALF) for name in ("q", "k", "v", "dO")}
        self.starts, self.arrays = {}, {"seq_len_q": ints(*of_q), "seq_len_kv": ints(*of_k)}
        for name, (batch, heads, longest, size) in self.dims.items():
            steps = [random.randint(0, gap) + length for length in (0, *self.lengths[name][:-1])]
            starts = torch.tensor([*steps, self.lengths[name][-1]]).cumsum(0)
            if name in self.padded:
                starts = torch.arange(batch + 1) * longest
            else:
                self.arrays[f"{name} offsets"] = (starts * heads * size).view(-1, 1, 1, 1)
            self.starts[name] = starts.tolist()
            if name in self.values:
                self.arrays[name] = self.rows(name, self.values[name])
                continue
            # The emulator takes a snapshot of all that an output's address might reach.
            room, dtype = batch * (longest + gap), torch.float32 if name == "stats" else HALF
            self.arrays[name] = torch.full((room, heads, size), UNTOUCHED, dtype=dtype)[: max(self.starts[name][-1], 1)]

    def rows(self, name, x):
        return end_to_end(x, self.lengths[name], self.starts[name], max(self.starts[name][-1], 1))

    def run(self, is_backward, bound=None):
        """`bound` turns a ragged tensor's array into what the pack holds."""
        graph, names = self.graph(is_backward), [*INPUTS[is_backward], *OUTPUTS[is_backward]]
        offsets = [f"{name} offsets" for name in names if name not in self.padded]
        pack = {x: moved(self.arrays[x], self.device) for x in (*names, *offsets, "seq_len_q", "seq_len_kv")}
        pack |= {name: moved(x, self.device) for name, x in self.extras.items()}
        graph.execute(pack | {name: bound(pack[name]) for name in names if bound}, workspace(graph, self.device))
        self.arrays |= {name: back(pack[name]) for name in OUTPUTS[is_backward]}

    def check(self, band=lambda i, j, diagonal: True, bound=None, **options):
        q, k, v, grad = self.values.values()
        (i, j), of_q, of_k = places(q, k), ints(*self.lengths["q"]), ints(*self.lengths["k"])
        want = wanted(grad, q, k, v, kept=(i < of_q) & (j < of_k) & band(i, j, of_k - of_q), **options)
        for is_backward in (False, True):
            self.run(is_backward, bound)
        for name, x in zip((*OUTPUTS[0], *OUTPUTS[1]), want, strict=True):
            got, right = self.arrays[name], self.rows(name, x)
            close(got[~right.isnan()], right[~right.isnan()], ROUGH, name)
            if name in self.padded:
                assert (got[right.isnan()] == (-math.inf if name == "stats" else 0)).all(), name
            else:
                assert (got[right.isnan()] == UNTOUCHED).all(), name


def test_each_tensor_has_its_own_gaps_and_they_change_between_calls(machine):
    step = Step(machine, heads=(2, 2, 2), use_causal_mask_bottom_right=True)
    for of_q, of_k in (((150, 0, 12), (140, 50, 9)), ((3, 129, 70), (64, 131, 0))):
        step.fill(of_q, of_k)
        step.check(lambda i, j, diagonal: j <= i + diagonal)


BIAS, SINK = torch.linspace(-9, 9, 4 * 40 * 48).sin().view(1, 4, 40, 48).half(), torch.arange(4.0).view(1, 4, 1, 1)


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        ({"bias": BIAS}, {"change": lambda s: s + BIAS}),
        ({"sink_token": SINK, "padded": ["stats"]}, {"sink": SINK.double()}),
        ({"use_causal_mask": True, "sliding_window_length": 7}, {"band": lambda i, j, _: (j <= i) & (j > i - 7)}),
        ({"score_mod": lambda g, s: g.tanh(s), "padded": ["o", "dK"]}, {"change": torch.tanh}),
        ({"heads": (4, 2, 1), "max_total_seq_len_q": 57, "max_total_seq_len_kv": 70}, {}),
        ({"sizes": (20, 20)}, {}),
        ({"padded": ["q", "dQ"]}, {}),
        ({"padded": ["k", "dO"]}, {}),
    ],
    ids=["bias", "sinks", "window", "score_mod", "totals", "unaligned", "padded_q", "padded_k"],
)
@pytest.mark.shared
@pytest.mark.sampled(8)
def test_options(device, given, meaning):
    step = Step(device, longest=(40, 48), **given)
    step.fill((40, 0, 17), (13, 9, 48))
    step.check(**meaning)


@pytest.mark.parametrize(
    ("longest", "of_q", "of_k"),
    [(1, (1, 0, 1), (70, 3, 9)), (12, (5, 12, 0), (70, 0, 9)), (40, (0, 0, 0), (0, 0, 0)), (40, (1,), (2,))],
)
@pytest.mark.shared
@pytest.mark.sampled(8)
def test_few_tokens(device, longest, of_q, of_k):
    step = Step(device, len(of_q), longest=(longest, 70))
    step.fill(of_q, of_k, gap=0)
    step.check()


@pytest.mark.shared
def test_dropout_keeps_the_weights_that_it_keeps_in_padded_tensors(device):
    seed, offset = ints(11, dtype=torch.int64), ints(3, dtype=torch.int64)
    step = Step(device, longest=(40, 48), dropout=(0.25, seed, offset))
    step.fill((33, 5, 40), (48, 20, 31))

    def describe(g, q, k, v, seed, offset):
        dump = g.tensor([3, 4, 40, 48], [7680, 1920, 48, 1], T.FLOAT)
        g.sdpa(q, k, v, generate_stats=False, dropout=(0.25, seed, offset), rng_dump=dump)
        return dump

    mask = run(device, describe, *(step.values[name] for name in "qkv"), seed, offset, io=T.HALF)
    step.check(weigh=lambda p: p * mask / 0.75)


@pytest.mark.shared
def test_fp8_has_padded_outputs_and_amaxes_of_the_real_tokens(device):
    q, k, v = factors(heads=(2, 2, 2), sizes=(32, 32), dtype=E4M3)
    (i, j), of_q, of_k = places(q, k), (20, 37), (50, 11)
    kept, grad = (i < ints(*of_q)) & (j < ints(*of_k)), randn(*q.shape, dtype=E4M3)
    out, lse = attended(q, k, v, kept=kept, weigh=lambda p: to_e4m3(p * 64) / 64)
    logits, o = (q.double() @ k.double().mT / 4).masked_fill(~kept, -math.inf), out.to(E4M3)
    weights = (logits - lse).exp().nan_to_num()
    ds = weights * (grad.double() @ v.double().mT - (o.double() * grad.double()).sum(3, keepdim=True)) / 4
    rounded = to_e4m3(ds * 64) / 64
    pulled = rounded @ k.double(), rounded.mT @ q.double(), (to_e4m3(weights * 64) / 64).mT @ grad.double()

    def describe(g, q, k, v, o, grad, stats, of_q, of_k, for_q, for_k, one, scale, descale):
        for item, offsets in zip((q, k, v, o, grad), (for_q, for_k, for_k, for_q, for_q), strict=True):
            item.set_ragged_offset(offsets).set_ragged_offset_multiplier(64)
        options = {"attn_scale": 0.25, "use_padding_mask": True, "seq_len_q": of_q, "seq_len_kv": of_k}
        row_max = g.tensor([2, 2, 37, 1], [74, 37, 1, 1], T.FLOAT)
        units = *[one] * 3, descale, scale, one
        forward = g.sdpa_fp8(q, k, v, *units, generate_stats=True, score_max=row_max, **options)
        units = *[one] * 5, descale, descale, scale, *[one] * 3, scale
        return *forward, row_max, *g.sdpa_fp8_backward(q, k, v, o, grad, stats, *units, **options)

    arrays = zip((q, k, v, o, grad), (of_q, of_k, of_k, of_q, of_q), strict=True)
    ragged = (Raw(packed(x.float(), lengths).to(E4M3), token_major(x) | {"data_type": E4M3}) for x, lengths in arrays)
    numbers = (torch.full((1, 1, 1, 1), x) for x in (1.0, 64.0, 1 / 64))
    got = run(device, describe, *ragged, lse.float(), ints(*of_q), ints(*of_k), sums(of_q), sums(of_k), *numbers)
    close(got[:5], [out, lse, amax(weights), amax(out), logits.amax(3, keepdim=True)], 1e-2)
    close(got[5:], [*pulled, *map(amax, (*pulled, ds))], 1e-2)


@pytest.mark.shared
def test_outputs_may_replace_inputs(device):
    step = Step(device, longest=(40, 48), sizes=(32, 32))
    step.fill((40, 0, 17), (13, 9, 48), gap=0)
    q, k, v, _ = step.values.values()
    i, j = places(q, k)
    out, _ = attended(q, k, v, kept=(i < ints(40, 0, 17)) & (j < ints(13, 9, 48)))
    pack = {name: moved(x, device) for name, x in step.arrays.items() if name.split()[0] not in ("dO", *OUTPUTS[1])}
    step.graph(False).execute(pack | {"o": pack["q"]}, workspace(step.graph(False), device))
    close(back(pack["q"]), step.rows("o", out), ROUGH)


@pytest.mark.parametrize("size", [32, pytest.param(20, marks=pytest.mark.sampled(0))])
@pytest.mark.shared
def test_addresses_are_not_read_past_the_last_sequence(device, size):
    step = Step(device, sizes=(size, size))
    step.fill((40, 0, 17), (13, 9, 48))
    step.arrays |= {name: torch.from_numpy(before_a_hole(step.arrays[name].numpy())) for name in step.values}
    step.check(bound=lambda x: getattr(x, "array", x).data_ptr())


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("v offsets", (0, 960, 480, 1440), "or decrease"),
        ("dO offsets", (0, 961, 1920, 2880), "must be whole tokens"),
        ("dK offsets", (0, 640, 1280, 1984), "within their tensor's array"),
        ("seq_len_q", (10, -1, 10), r"must lie in \[0"),
        ("seq_len_kv", (9, 11, 5), "between two ragged offsets of [kv]"),
        ("seq_len_kv", (10, 10, 10), "max_total_seq_len_kv"),
    ],
)
def test_bad_lengths_and_offsets_raise_before_anything_is_written(name, values, message):
    step = Step("cpu", longest=(40, 48), max_total_seq_len_kv=29)
    step.fill((10, 10, 10), (10, 10, 10), gap=0)
    step.arrays["seq_len_kv"] = ints(10, 10, 9)
    step.arrays[name] = ints(*values, dtype=step.arrays[name].dtype)
    with pytest.raises(fw.OutOfRangeError, match=message):
        step.run(is_backward=True)
    assert all((step.arrays[name] == UNTOUCHED).all() for name in OUTPUTS[1])


def test_the_plans_copy_no_operand_and_no_result(monkeypatch):
    monkeypatch.setattr(backend("emulator"), "emulated", TARGETS["sm_90"])
    tokens, heads = 5000, 8
    totals = {"max_total_seq_len_q": tokens, "max_total_seq_len_kv": tokens}
    step = Step("emulator", 64, (heads, 2, 2), (4096, 4096), (128, 128), **totals)
    # A token has a few table entries, and in the backward pass two floats for each head. One row of k has 512 bytes.
    assert step.graph(False).get_workspace_size() < 32 * tokens
    assert step.graph(True).get_workspace_size() < (64 + 8 * heads) * tokens


@pytest.mark.parametrize("longest", [(40, 48), (12, 48)], ids=["packed", "padded"])
@pytest.mark.parametrize("name", ["q", "o", "stats", "dQ", "dV"])
def test_offsets_that_leave_a_sequence_too_few_rows_raise(name, longest):
    step = Step("cpu", longest=longest)
    step.fill((10, 10, 10), (10, 10, 10), gap=0)
    step.arrays[f"{name} offsets"][1] //= 2
    for is_backward in (False, True):
        if name in (*INPUTS[is_backward], *OUTPUTS[is_backward]):
            with pytest.raises(fw.OutOfRangeError, match="between two ragged offsets"):
                step.run(is_backward)
            assert all((step.arrays[x] == UNTOUCHED).all() for x in OUTPUTS[is_backward])
