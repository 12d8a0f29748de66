"""mode="reduce-overhead": replays give eager's results, whatever moves, aliases or stays alive between calls."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from fusewright.torch.runtime import graph_cache
from tests.torch.support import trained

pytestmark = pytest.mark.usefixtures("fresh_torch")
gpu = pytest.mark.gpu


def graphed(function, **settings):
    return torch.compile(function, backend="fusewright", mode="reduce-overhead", **settings)


def randn(*shape, grad=False):
    return torch.randn(shape, device="cuda", requires_grad=grad)


def network():
    return trained(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64), nn.Tanh())).cuda()


def test_temporaries_views_and_writes_are_replayed(hardware, replays):
    def function(x, row, total):
        y = (x * row).softmax(0).cumsum(1)
        total += y.sum()
        return y[1:, ::2], y.t(), (y - y.mean(0)).amax(1), x[2]

    ours, totals, kept = graphed(function), torch.zeros(2, device=hardware), []
    for _ in range(5):
        args = torch.randn(6, 20, device=hardware)[:, 3:11], torch.randn(8, device=hardware).expand(6, 8)
        kept.append((args, ours(*args, totals[0]), function(*args, totals[1])))
    for _, got, want in kept:
        torch.testing.assert_close((got, totals[0]), (want, totals[1]), check_stride=True)
    assert len(replays) == 4 and len(set(replays)) == 1


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_changing_offset_is_replayed(hardware, is_dynamic, replays):
    def step(x, seen, unused):
        positions = torch.arange(x.shape[1], device=x.device) + max(seen - 5, 0)
        return seen + 1, (x * (positions <= seen)).sum(1) + (positions - seen).sum(), 2 * unused

    ours = torch.compile(step, backend="fusewright", mode="reduce-overhead", fullgraph=True)
    for seen in (*range(2, 14), 2**40):
        x = torch.randn(3, 16, device=hardware)
        if is_dynamic:
            torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(ours(x, seen, seen + 7), step(x, seen, seen + 7))
    assert len(replays) >= 7


def test_a_changing_offset_keeps_the_cpu_s_launch_table(tables):
    def step(x, seen):
        return seen + 1, (x * (torch.arange(16) <= seen)).sum(1)

    ours = graphed(step)
    for seen, x in enumerate(torch.randn(6, 3, 16), 2):
        torch.testing.assert_close(ours(x, seen), step(x, seen))
    assert len(tables) == 3


def test_a_changing_size_is_no_offset(hardware):
    def step(x, seen):
        return x[:seen].sum() + (torch.arange(4, device=x.device) + seen).sum(), seen + 1

    ours, x = torch.compile(step, backend="fusewright", mode="reduce-overhead"), torch.randn(32, device=hardware)
    for seen in (3, 4, 5, 5, 5, 5, 9, 5):
        torch.testing.assert_close(ours(x, seen), step(x, seen))


def test_what_needs_the_host_is_not_captured():
    x = torch.randn(5)
    assert "depends on values" in graph_cache.why_not_capturable(
        make_fx(torch.nonzero, tracing_mode="symbolic")(x).graph
    )
    assert "one GPU" in graph_cache.why_not_capturable(make_fx(torch.exp, tracing_mode="fake")(x).graph)


def test_an_input_that_moves_is_copied_from_then_on_and_a_parameter_never_is():
    weights, inputs = [nn.Parameter(torch.zeros(3)) for _ in range(2)], [torch.zeros(3) for _ in range(3)]
    sizes = graph_cache._ShapeEntry([weights[0], inputs[0]], (), ())
    assert sizes.graphs([weights[0], inputs[0]]) is None
    first = sizes.graphs([weights[0], inputs[1]])
    assert first == [] and sizes.copied_in == [1] and sizes.graphs([weights[0], inputs[2]]) is first
    assert sizes.graphs([weights[1], inputs[0]]) is None
    assert sizes.graphs([weights[1], inputs[1]]) is not first and sizes.copied_in == [1]


@gpu
def test_results_outlast_later_calls(replays):
    model, inputs = network(), [randn(8, 64) for _ in range(6)]
    ours = graphed(model)
    with torch.no_grad():
        for got, x in zip([ours(x) for x in inputs], inputs, strict=True):
            torch.testing.assert_close(got, model(x))
    assert len(replays) == 5 and len(set(replays)) == 1


@gpu
def test_an_input_may_stay_for_a_while_and_then_move(replays):
    x, ours = randn(33), graphed(lambda x: x.exp().cumsum(0))
    for given in (x, x, x, randn(33), randn(34)[1:], x):
        given.normal_()
        torch.testing.assert_close(ours(given), given.exp().cumsum(0))
    assert len(replays) == 5


@gpu
def test_views_gaps_and_repeats_keep_their_layouts(replays):
    def function(x, row):
        y = (x * row).sin()
        return y[1:, ::2], y.t(), x[2], (y + 1).view(torch.int32), x.sum(0).expand(3, -1)

    ours, kept = graphed(function), []
    for _ in range(4):
        kept.append(args := (randn(6, 20)[:, 3:11], randn(8).expand(6, 8)))
        got, want = ours(*args), function(*args)
        torch.testing.assert_close(got[3].view(torch.float32), want[3].view(torch.float32))
        torch.testing.assert_close([*got[:3], got[4]], [*want[:3], want[4]], check_stride=True)
        assert got[0].untyped_storage().data_ptr() == got[1].untyped_storage().data_ptr()
        assert got[2].data_ptr() == args[0][2].data_ptr()
    assert len(replays) == 3


@gpu
def test_each_cache_that_is_written_gets_its_own_updates(replays):
    def step(cache, x, at):
        cache.index_copy_(0, at, x.tanh())
        at += 1
        return cache.sum(0)

    ours = graphed(step)
    states = [[torch.zeros(8, 16, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")] for _ in range(2)]
    twins = copy.deepcopy(states)
    for x in randn(6, 1, 16):
        for (cache, at), (twin, its) in zip(states, twins, strict=True):
            torch.testing.assert_close(ours(cache, x, at), step(twin, x, its))
    torch.testing.assert_close(states, twins)
    assert len(replays) >= 9 and len(set(replays)) >= 2


@gpu
def test_dropout_is_fresh_in_each_replay_and_follows_the_seed(replays):
    ours, x = graphed(lambda x: F.dropout(x.exp(), 0.5)), randn(4096, grad=True)

    def masks():
        torch.manual_seed(7)
        for _ in range(6):
            y = ours(x)
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
            yield y != 0

    first = torch.stack(list(masks()))
    assert len(first.unique(dim=0)) == 6 and abs(first.float().mean() - 0.5) < 0.02
    assert torch.equal(first, torch.stack(list(masks()))) and len(replays) >= 18


@gpu
def test_training_follows_eager(replays):
    model = nn.Sequential(network(), trained(nn.BatchNorm1d(64)).cuda())
    twin = copy.deepcopy(model)
    runs = [(m, torch.optim.SGD(m.parameters(), 0.1)) for m in (graphed(model), twin)]
    for step, (x, y) in enumerate(randn(10, 2, 32, 64)):
        for runner, optimizer in runs:
            F.mse_loss(runner(x), y).backward()
            if step % 2:  # so gradients accumulate, and must not be the graph's memory
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)
    assert len(replays) >= 15


@gpu
def test_forward_passes_may_wait_for_their_backward_passes(replays):
    model = network()
    ours = graphed(model)
    for _ in range(4):
        inputs = [randn(8, 64, grad=True) for _ in range(4)]
        leaves = [*inputs, *model.parameters()]
        got, want = (sum(run(x).square().sum() for x in inputs) for run in (ours, model))
        for _ in range(2):
            pulls = [torch.autograd.grad(loss, leaves, retain_graph=True) for loss in (got, want)]
            torch.testing.assert_close(*pulls, rtol=1e-4, atol=1e-4)
        del got
    assert len(replays) >= 8


@gpu
def test_layers_that_share_a_graph_keep_their_own_weights(replays):
    layers = [network() for _ in range(3)]
    compiled = [graphed(layer) for layer in layers]
    with torch.no_grad():
        for x in randn(4, 8, 64):
            torch.testing.assert_close(nn.Sequential(*compiled)(x), nn.Sequential(*layers)(x))
    assert len(set(replays)) == 3


@gpu
def test_each_size_and_stream_has_a_graph(replays):
    ours, side = graphed(lambda x: (x @ x.t()).softmax(1), dynamic=True), torch.cuda.Stream()
    for stream in (torch.cuda.current_stream(), side):
        with torch.cuda.stream(stream):
            for rows in (5, 9) * 3:
                x = randn(rows, 16)
                torch.testing.assert_close(ours(x), (x @ x.t()).softmax(1))
    assert len(replays) == 8


@gpu
def test_an_op_that_cannot_be_captured_runs_as_usual(fresh_torch, replays):
    @torch.library.custom_op("graph_tests::peek", mutates_args=())
    def peek(x: torch.Tensor) -> torch.Tensor:
        return x * x.max().item()

    peek.register_fake(torch.empty_like)
    ours = graphed(lambda x: peek(x + 1).sin())
    for x in randn(4, 16):
        torch.testing.assert_close(ours(x), peek(x + 1).sin())
    assert not replays and "capturing it failed" in fresh_torch.pop()[0]
    assert torch.rand(4, device="cuda").unique().numel() == 4 and not torch.cuda.is_current_stream_capturing()
