"""For each constraint, a graph that meets it and its twin that does not."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright import cudnn
from tests.cudnn.support import TRAINING, A, NotSupported, Raw, T, ints, new_graph, randn, run

ORDER, MODE, MOE, POOL = (
    cudnn.tensor_reordering,
    cudnn.reduction_mode,
    cudnn.moe_grouped_matmul_mode,
    cudnn.resample_mode,
)
ONES, IMAGE, CHANNELS, HEADS = (1, 1, 1, 1), (2, 4, 6, 6), (1, 4, 1, 1), (2, 4, 8, 16)
CONV = [1, 1], [1, 1], [1, 1]


class Making:
    """A graph, which gives a row-major tensor when it is called with a dim."""

    def __init__(self):
        self.graph = new_graph()

    def __call__(self, *dim, kind=T.FLOAT):
        return self.graph.tensor(dim, torch.empty(dim, device="meta").stride(), kind)

    def __getattr__(self, name):
        return getattr(self.graph, name)

    def ints(self, *dim):
        return self(*dim, kind=T.INT32)

    def attend(self, q=HEADS, k=HEADS, v=HEADS, kind=T.HALF, **options):
        factors = (self(*x, kind=kind) if isinstance(x, tuple) else x for x in (q, k, v))
        return self.sdpa(*factors, **({"generate_stats": False} | options))

    def back(self, o=HEADS, stats=(2, 4, 8, 1), **options):
        return self.sdpa_backward(
            *(self(*x, kind=T.HALF) for x in (HEADS, HEADS, HEADS, o, HEADS)), self(*stats), **options
        )

    def lengths(self, batch=2):
        return {"seq_len_q": self.ints(batch, 1, 1, 1), "seq_len_kv": self.ints(2, 1, 1, 1)}

    def ragged(self, count=3, kind=T.INT32):
        return self(*HEADS, kind=T.HALF).set_ragged_offset(self(count, 1, 1, 1, kind=kind))

    def stats(self, dim=CHANNELS):
        return self(*CHANNELS), self(*dim), self(*CHANNELS)


def twin(describe, good, bad, words, error=ValueError):
    return pytest.param(describe, good, bad, words, error, id=words)


TWINS = [
    # Tensors
    twin(lambda g, x: g.add(g(4, 8), g(4, x)), 1, 7, "cannot broadcast"),
    twin(lambda g, x: g.add(g(4, 1), g(x, 8)), 4, 1, "needs strides"),
    twin(lambda g, x: g.neg(g(4, 8).set_stride(x)), [8, 1], [1], "a stride for each axis"),
    twin(lambda g, x: g.neg(g(4, 8).set_dim([x, 8])), 0, -1, "a length and a stride"),
    twin(lambda g, x: g.neg(g(4, 8).set_dim([x, 8])), 2**20, 2**60, "exceeds", NotSupported),
    twin(lambda g, x: g.neg(g(1, 8).set_stride([x, 1])), 2**20, 2**62, "and stride .* exceeds", NotSupported),
    twin(lambda g, x: g.neg(g(4, 8)).set_stride(x), [1, 4], [0, 1], "overlap"),
    twin(lambda g, x: g.neg(g(4, 8)).set_dim(x), [4, 8], [8, 4], "comes out with dim"),
    twin(lambda g, x: g.neg(g(4).set_is_virtual(x)), False, True, "has no value"),
    twin(lambda g, x: g.neg(g(4).set_uid(1)).set_uid(x), 2, 1, "same uid", RuntimeError),
    twin(lambda g, x: g.neg(g(x).set_is_pass_by_value(True)), 1, 2, "one number", NotSupported),
    twin(lambda g, x: g.neg(g.neg(g(1)).set_is_pass_by_value(x)), False, True, "both virtual and passed"),
    twin(lambda g, x: g.neg(g(4, kind=x)), torch.half, torch.complex64, "complex64", NotSupported),
    twin(lambda g, x: g.neg(g.tensor_like(np.zeros(4, x))), np.float32, np.complex128, "complex128", NotSupported),
    twin(lambda g, x: g.neg(g(4), x), torch.double, torch.complex64, "compute type complex64", NotSupported),
    twin(lambda g, x: g.neg(g(4).set_reordering_type(x)), ORDER.NONE, ORDER.F16x16, "F16x16", NotSupported),
    twin(lambda g, x: g.neg(g(4).set_reordering_type(x)), ORDER.NONE, ORDER.F8_128x4, "scales of blocks", NotSupported),
    twin(lambda g, x: g.neg(g(2, x)).set_data_type(T.INT8x4), 8, 6, "do not fill"),
    twin(lambda g, x: g.neg(g(2, 4).set_vector_count_and_dimension(4, x)), 1, 2, "along axis 2"),
    twin(lambda g, x: g.neg(g(4, 3, kind=T.INT4).set_stride([x, 1])), 3, 4, "must be dense", NotSupported),
    twin(lambda g, x: g.neg(g.ragged(x)), 3, 2, "B \\+ 1 integers"),
    twin(lambda g, x: g.neg(g.ragged(kind=x)), T.INT64, T.FLOAT, "ragged offsets of float32"),
    twin(lambda g, x: g.neg(g.ragged().set_data_type(x)), T.INT8, T.INT4, "only one of", NotSupported),
    twin(lambda g, x: g.gen_index(g(4, 8), x), 1, 2, "axis 2 is out of range"),
    # Products
    twin(lambda g, x: g.matmul(g(2, 4, 8), g(2, x, 3)), 8, 7, "cannot multiply"),
    twin(lambda g, x: g.matmul(g(2, 4, 8), g(*x)), (1, 8, 3), (8, 3), "equally many dimensions"),
    twin(lambda g, x: g.matmul(g(4, 4, 8), g(x, 8, 3)), 2, 3, "matmul's batch"),
    twin(lambda g, x: g.matmul(g(4, 4, kind=x), g(4, 4, kind=x)), T.INT8, T.BOOLEAN, "bool", NotSupported),
    twin(lambda g, x: g.matmul_fp8(g(4, 4), g(4, 4), g(1), g(x), g(1)), 1, 2, "descale_B must have one element"),
    twin(lambda g, x: g.matmul_fp8(g(4, 4), g(4, 4), g(1), g(1), g(1), g.ints(x, 1)), 1, 4, "m_override"),
    twin(lambda g, x: g.conv_fprop(g(*IMAGE), g(8, 4, 3, 3), x, [1, 1], [1, 1]), [0, 0], [], "pre_padding is \\[\\]"),
    twin(lambda g, x: g.conv_fprop(g(*IMAGE), g(8, 4, 3, 3), [1, 1], [x, 1], [1, 1]), 2, 0, "stride must be at least"),
    twin(
        lambda g, x: g.conv_fprop(g(*IMAGE), g(8, 4, 3, 3), [1, 1], [x, 1], [1, 1]), 99, 2**62, "exceed", NotSupported
    ),
    twin(lambda g, x: g.conv_fprop(g(*IMAGE), g(8, x, 3, 3), *CONV), 2, 3, "times the number of groups"),
    twin(lambda g, x: g.conv_fprop(g(*IMAGE), g(8, 4, x, 3), *CONV), 8, 9, "does not fit"),
    twin(lambda g, x: g.conv_fprop(g(*IMAGE), g(*x), *CONV), (8, 4, 3, 3), (8, 4, 3), "3, 4 or 5 dimensions"),
    twin(
        lambda g, x: x(g.conv_dgrad(g(*IMAGE), g(4, 4, 3, 3), *CONV)),
        lambda y: y.set_dim(IMAGE),
        lambda y: y,
        "set_dim",
    ),
    twin(lambda g, x: g.conv_wgrad(g(*IMAGE), g(*IMAGE), *CONV).set_dim([4, 4, x, 3]), 3, 2, "its gradient has"),
    twin(lambda g, x: g.moe_grouped_matmul(g(x, 9, 8), g(2, 8, 4), g.ints(2, 1, 1)), 1, 2, "\\[1, tokens, size\\]"),
    twin(lambda g, x: g.moe_grouped_matmul(g(1, 9, 8), g(2, 8, 4), g.ints(x, 1, 1)), 4, 3, "takes shapes"),
    twin(
        lambda g, x: g.moe_grouped_matmul(g(1, 9, 8), g(2, 8, 4), g(2, 1, 1, kind=x)),
        T.INT64,
        T.FLOAT,
        "integers along",
    ),
    twin(
        lambda g, x: g.moe_grouped_matmul(g(1, 9, 8), g(2, 8, 4), g.ints(2), mode=x),
        MOE.NONE,
        MOE.GATHER,
        "token_index",
    ),
    twin(
        lambda g, x: g.moe_grouped_matmul(
            g(1, 9, 8), g(2, 8, 4), g.ints(2), g.ints(9), g.ints(9), MOE.SCATTER, top_k=x
        ),
        1,
        0,
        "top_k",
    ),
    twin(lambda g, x: g.moe_grouped_matmul_bwd(g(1, 9, 4), g(1, 9, 8), g.ints(x)), 2, 0, "is empty"),
    twin(lambda g, x: g.moe_grouped_matmul_bwd(g(1, 9, 4), g(1, x, 8), g.ints(2)), 9, 8, "equally many tokens"),
    # Norms
    twin(
        lambda g, x: g.layernorm(x, g(4, 8), g(1, 8), None, g(1)), TRAINING, cudnn.norm_forward_phase.NOT_SET, "phase"
    ),
    twin(lambda g, x: g.layernorm(TRAINING, g(4, 8), g(*x), None, g(1)), (1, 8), (8,), "scale must have 2 dimensions"),
    twin(lambda g, x: g.rmsnorm(TRAINING, g(4, 8), g(1, 8), g(1, x), g(1)), 8, 4, "bias has dim"),
    twin(lambda g, x: g.adalayernorm(TRAINING, g(4, 8), g(4, 8), None, g(x)), 1, 2, "epsilon must have one element"),
    twin(
        lambda g, x: g.instancenorm(TRAINING, g(*IMAGE), g(*x), g(*CHANNELS), g(1)),
        CHANNELS,
        IMAGE,
        "scale must have dim",
    ),
    twin(lambda g, x: g.genstats(g(*x)), (4, 8), (4,), "a batch and channels"),
    twin(
        lambda g, x: g.batchnorm(g(*IMAGE), *g.stats(), x and g(*CHANNELS), g(1), g(1)), 1, None, "running statistics"
    ),
    twin(
        lambda g, x: g.batchnorm_inference(g(*IMAGE), *g.stats(x), g(*CHANNELS)),
        CHANNELS,
        ONES,
        "inv_variance must have",
    ),
    twin(
        lambda g, x: g.batchnorm_backward(g(*IMAGE), g(*IMAGE), *g.stats(), [g(8)] * x),
        0,
        2,
        "peer_stats",
        NotSupported,
    ),
    twin(lambda g, x: g.dbn_weight(g(*x), g(*IMAGE), *g.stats()), IMAGE, CHANNELS, "grad must have dim"),
    twin(
        lambda g, x: g.bn_finalize(g(*CHANNELS), *g.stats(x), g(1), g(1)),
        CHANNELS,
        ONES,
        "must have dim \\[1, 4, 1, 1\\]",
    ),
    twin(
        lambda g, x: g.instancenorm_backward(g(2, 4, 6), g(2, 4, 6), g(1, 4, 1), *[g(2, 4, 1)] * x), 2, 0, "no epsilon"
    ),
    twin(lambda g, x: g.layernorm_backward(g(4, 8), g(4, 8), g(1, 8), g(x, 1), g(4, 1)), 4, 1, "mean must have dim"),
    twin(
        lambda g, x: g.rmsnorm_backward(g(4, 8), g(4, 8), g(1, 8), g(4, 1), False)[1].set_dim([1, x]),
        8,
        2,
        "the scale's",
    ),
    # Views and the others
    twin(lambda g, x: g.slice(g(4, 8), [slice(None, None, x)]), 2, -1, "positive steps"),
    twin(lambda g, x: g.slice(g(4, 8), [slice(1)] * x), 2, 3, "at most 2 slices"),
    twin(lambda g, x: g.slice(g(4, kind=x), [slice(1)]), T.FLOAT, T.HALF, "the input's data type", RuntimeError),
    twin(lambda g, x: g.transpose(g(4, 8), [1, x]), 0, 1, "each of the 2 axes once", RuntimeError),
    twin(lambda g, x: g.reshape(g(4, 8)).set_dim([2, x]), 16, 15, "differ in their elements"),
    twin(lambda g, x: g.reshape(g(4, 8).set_stride([x, 1])).set_dim([32]), 8, 9, "the same memory", NotSupported),
    twin(lambda g, x: g.concatenate([g(4, 8), g(x, 3)], 1), 4, 5, "cannot join"),
    twin(lambda g, x: g.concatenate([g(4, 8)] * x, 1), 1, 0, "needs one input or more"),
    twin(lambda g, x: g.reduction(g(4, 8), MODE.ADD).set_dim([1, x]), 8, 4, "1 for the reduced axes"),
    twin(lambda g, x: g.reduction(g(4, 8), x).set_dim([1, 1]), MODE.MAX, MODE.NOT_SET, "mode is NOT_SET"),
    twin(lambda g, x: g.rope(g(*HEADS), g(8, 1, 1, 6), rope_dim=x), 6, 7, "must be even"),
    twin(lambda g, x: g.rope_backward(g(*HEADS), g(x, 1, 1, 16)), 9, 7, "freqs must have dim"),
    twin(lambda g, x: g.block_scale_quantize(g(4, 64), x), 32, 24, "must divide"),
    twin(lambda g, x: g.block_scale_quantize(g(4, 64), 32)[1].set_data_type(x), T.HALF, T.INT8, "a float of 8 bits"),
    twin(lambda g, x: g.neg(g.block_scale_dequantize(g(4, 64), g(4, x), [1, 16])), 4, 3, "descale has dim"),
    twin(
        lambda g, x: g.neg(g.block_scale_dequantize(g(4, 64), g(4, 4), [16]).set_output(x)),
        False,
        True,
        "must be virtual",
        RuntimeError,
    ),
    twin(lambda g, x: g.rng(1, 0, cudnn.rng_distribution.BERNOULLI, x, [4]), 0.5, 1.5, "must lie in"),
    twin(lambda g, x: g.rng(g(1, kind=x), dim=[4]), T.INT64, T.FLOAT, "seed must be an integer"),
    twin(lambda g, x: g.resample(g(*IMAGE), POOL.MAXPOOL, [x, 2], [1, 1]), 6, 7, "must fit"),
    twin(
        lambda g, x: g.resample(g(*IMAGE), x, [2, 2], [Fraction(1, 2), 1]), POOL.NEAREST, POOL.MAXPOOL, "no fractions"
    ),
    twin(lambda g, x: g.resample(g(*IMAGE), POOL.MAXPOOL, [2, 2], [x, 1]), 99, 2**31, "no item may", NotSupported),
    twin(
        lambda g, x: g.resample(g(*IMAGE), POOL.NEAREST, [1, 1], [1, 1 + Fraction(1, x)]),
        1000,
        2**60,
        "denominator",
        NotSupported,
    ),
    twin(lambda g, x: g.resample(g(*IMAGE), POOL.MAXPOOL, [2, 2], [1] * x), 2, 1, "an item of each list"),
    twin(
        lambda g, x: g.resample(g(1, 1, 300), POOL.MAXPOOL, [x], [1], generate_index=True)[1].set_data_type(T.INT8),
        128,
        129,
        "cannot count",
    ),
    twin(lambda g, x: g.softmax(g(*HEADS), g(1, x, 1, 1)), 4, 3, "sink cannot broadcast"),
    twin(
        lambda g, x: g.diagonal_band_mask(g(*HEADS), 0.0, left_bound=2, shift_right_bound=x),
        None,
        1,
        "one of left_bound",
    ),
    twin(
        lambda g, x: g.paged_cache_load(g(*HEADS), g.ints(2), g.ints(2, 1, 3, 1)).set_dim([2, 4, x, 16]),
        24,
        25,
        "do not hold",
    ),
    twin(lambda g, x: g.paged_cache_load(g(*HEADS), g.ints(2), g.ints(2, x, 3, 1)), 1, 2, "\\[B, 1, pages, 1\\]"),
    # Attention
    twin(lambda g, x: g.attend(is_inference=x), None, True, "exactly one of", RuntimeError),
    twin(
        lambda g, x: g.attend(use_causal_mask=True, diagonal_band_right_bound=x),
        None,
        0,
        "the same thing",
        RuntimeError,
    ),
    twin(lambda g, x: g.attend(sliding_window_length=x), 1, 0, "left bound must be"),
    twin(lambda g, x: g.attend(q=x), HEADS, HEADS[1:], "q must have 4 dimensions"),
    twin(lambda g, x: g.attend(k=(2, x, 8, 16)), 2, 3, "must each divide"),
    twin(lambda g, x: g.attend(v=(2, 4, x, 16)), 8, 9, "equally long"),
    twin(lambda g, x: g.attend(kind=x), T.FLOAT, T.DOUBLE, "float64", NotSupported),
    twin(lambda g, x: g.attend(bias=g(1, 1, 8, x)), 8, 7, "bias has shape"),
    twin(lambda g, x: g.attend(sink_token=g(1, 4, x, 1)), 1, 8, "sink_token must have dim"),
    twin(lambda g, x: g.attend(use_padding_mask=True, **g.lengths() if x else {}), True, False, "need seq_len_q"),
    twin(lambda g, x: g.attend(k=g.ragged(), **g.lengths() if x else {}), True, False, "need seq_len_kv"),
    twin(lambda g, x: g.attend(**g.lengths(x)), 2, 3, "first axis must have length"),
    twin(lambda g, x: g.attend(dropout=(x, g.ints(1), g.ints(1))), 0.5, 1.0, "dropout must be"),
    twin(lambda g, x: g.attend(dropout=(0.5, g.ints(1), g.ints(1))[:x]), 3, 2, "dropout must be \\("),
    twin(lambda g, x: g.attend(block_mask=g(*ONES, kind=x)), T.UINT8, T.FLOAT, "block_mask", NotSupported),
    twin(
        lambda g, x: g.attend(score_mod=lambda g, s: g.neg(s).set_output(x)), False, True, "stay virtual", NotSupported
    ),
    twin(
        lambda g, x: g.attend(score_mod=lambda g, s: g.softmax(s)[0] if x else s),
        False,
        True,
        "Only pointwise",
        NotSupported,
    ),
    twin(lambda g, x: g.attend(score_mod=lambda g, s: x and s), 1, None, "must return a tensor"),
    twin(lambda g, x: g.back(o=x), HEADS, IMAGE, "out must have shape"),
    twin(lambda g, x: g.back(stats=(2, 4, 8, x)), 1, 2, "stats must have dim"),
    twin(lambda g, x: g.back(bias=x and g(1, 1, 8, 8), dBias=g(1, 1, 8, 8)), 1, None, "and no bias"),
    twin(
        lambda g, x: g.back(bias=(bias := g(1, 1, 8, 8)), dBias=x(g, bias)),
        lambda g, b: g.tensor_like(b),
        lambda g, b: b,
        "also reads",
    ),
    twin(
        lambda g, x: g.sdpa_fp8(*[g(*HEADS, kind=x)] * 3, *[g(1)] * 6, True),
        T.FP8_E5M2,
        T.HALF,
        "takes float8",
        NotSupported,
    ),
    twin(
        lambda g, x: g.sdpa_mxfp8(
            *[g(1, 1, 96, 96, kind=T.FP8_E4M3)] * 3, *[g(1, 1, 96, x)] * 2, g(1, 1, 3, 96), generate_stats=False
        ),
        3,
        2,
        "descale_q has dim",
    ),
]


def validated(describe, value):
    graph = Making()
    found = describe(graph, value)
    (found[0] if isinstance(found, list) else found).set_output(True)
    graph.validate()


@pytest.mark.parametrize(("describe", "good", "bad", "words", "error"), TWINS)
def test_twins(describe, good, bad, words, error):
    validated(describe, good)
    with pytest.raises(error, match=words) as caught:
        validated(describe, bad)
    assert isinstance(caught.value, fw.FusewrightError)


def test_what_is_unset_is_named():
    for options, words in (
        ({"io": T.NOT_SET}, "'x'.* no data type"),
        ({"compute": T.NOT_SET}, "'n'.* no compute type"),
        ({}, "no output"),
    ):
        graph = new_graph(**options)
        graph.neg(graph.tensor([4], [1], name="x"), name="n").set_output(bool(options))
        with pytest.raises(ValueError, match=words):
            graph.validate()


def test_an_unsupported_node_chains_and_is_the_first_complaint():
    g = Making()
    g.conv_dgrad(g(*IMAGE), g(4, 4, 3, 3), *CONV)  # it has no dim
    first = g.rope(g(*HEADS, kind=torch.complex64), g(8, 1, 1, 16), name="turn").set_output(True).set_uid(4)
    for item in g.genstats(g.neg(first).set_reordering_type(ORDER.INT8x32), name="later"):
        item.set_output(True).set_uid(4)
    assert first.get_uid() == 4
    for step in (g.validate, g.build):
        with pytest.raises(NotSupported, match=r"node 'turn' \(rope\).*complex64"):
            step()


def test_a_call_that_raises_leaves_the_graph_as_it_was():
    g = Making()
    x, stranger = g(*HEADS), Making()(*HEADS)
    g.neg(x).set_output(True)
    before = repr(g.graph)

    def failing(graph, scores):
        graph.add(graph.neg(scores), graph.tensor([1], [1]))
        raise KeyError("the user's own")

    for call, error in [
        (lambda: g.add(stranger, 3), TypeError),
        (lambda: g.add(x), TypeError),
        (lambda: g.relu(x, name=5), TypeError),
        (lambda: g.relu(x, compute_data_type="float"), TypeError),
        (lambda: g.conv_fprop(stranger, x, padding="same"), TypeError),
        (lambda: g.sdpa(x, x, x, score_mod=lambda graph, s: graph.neg(s)), RuntimeError),
        (lambda: g.sdpa(x, x, x, True, score_mod=failing), KeyError),
        (lambda: g.tensor([1.5], [1]), TypeError),
        (lambda: g.tensor_like([1, 2]), TypeError),
        (lambda: g.tensor([np.ones(2)], [1]), fw.ArgumentError),
        (lambda: g.relu(x, Fraction(10**5000, 3)), fw.ArgumentError),
        (lambda: g.tensor_scalar(10**5000, cudnn.scalar_type.RUNTIME_PARAM), fw.ArgumentError),
    ]:
        with pytest.raises(error):
            call()
        assert repr(g.graph) == before
    g.build(A)


@pytest.mark.parametrize("offsets", [(0, 64, 32), (0, 33, 64), (-32, 0, 32), (0, 64, 160)])
def test_bad_ragged_offsets_raise_before_anything_is_written(offsets):
    def describe(g, x, offsets):
        return g.neg(x.set_ragged_offset(offsets)).set_stride([96, 48, 16, 1])

    rows, y = Raw(randn(4, 2, 16), {"dim": [2, 2, 3, 16], "stride": [96, 16, 32, 1]}), torch.zeros(2, 2, 3, 16)
    with pytest.raises(fw.OutOfRangeError, match="ragged offsets"):
        run("cpu", describe, rows, ints(*offsets), into={0: y})
    assert not y.any()


@pytest.mark.parametrize("starts", [(-1, 4), (5, 4), (0, 10)])
def test_bad_first_token_offsets_raise_in_the_gradient(starts):
    with pytest.raises(fw.OutOfRangeError, match="first_token_offset"):
        run("cpu", lambda g, *x: g.moe_grouped_matmul_bwd(*x), randn(1, 9, 4), randn(1, 9, 8), ints(*starts))
