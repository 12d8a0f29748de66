"""torch.compile(backend="fusewright") as its users meet it."""

import copy
import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.torch.options import parse
from fusewright.torch.partition import cast_batching
from tests.torch.support import TOLERANCE, agrees, assert_alike, compiled, left, observe, trained

pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore::UserWarning")]

LIBRARY = {"library_calls": True}


@pytest.fixture
def randn(hardware):
    return lambda *shape, grad=False, **options: torch.randn(shape, device=hardware, requires_grad=grad, **options)


def test_a_plain_install_registers_the_back_end_and_it_logs_without_inductor():
    program = """if True:
        import sys, torch
        x = torch.randn(4, 8, requires_grad=True)
        torch.compile(lambda x: (x.softmax(1) @ x.T).sum(), backend="fusewright")(x).backward()
        assert not [name for name in sys.modules if name.endswith(("_inductor.compile_fx", "_inductor.graph"))]
    """
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"TORCH_LOGS": "+fusewright"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for text in ("forward graph: 2 kernels, 1 op left", "backward graph", "PyTorch aten.mm", "def run(", 'extern "C"'):
        assert text in done.stderr


def test_explain_lists_kernels_and_the_ops_left_with_their_reasons(randn):
    @torch.library.custom_op("fusewright_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)

    def function(x, w, *, gain):
        y = F.gelu(F.layer_norm(x, [8]) @ w) * gain
        return y, torch.fft.fft(twice(y.detach())).abs()

    explanation = fw.torch.explain(function, randn(4, 8), randn(8, 8, grad=True), gain=3, options=LIBRARY)
    reasons = dict(explanation.fallbacks)
    assert reasons.keys() == {"aten.mm", "fusewright_tests.twice", "aten._fft_r2c", "aten.abs"}
    assert "custom op" in reasons["fusewright_tests.twice"] and "complex64" in reasons["aten.abs"]
    assert [kernel.ops for kernel in explanation.kernels] == [
        ("layer_norm",),
        ("gelu", "mul"),
        ("mul", "gelu_backward"),
    ]
    assert "backward graph: 1 kernel, 1 op left to PyTorch" in str(explanation)
    agrees(lambda x, w: function(x, w, gain=3), randn(4, 8), randn(8, 8, grad=True), theirs=None)


@pytest.mark.parametrize("settings", [{"options": {"fast": True}}, {"options": {"eager_random": 1}}, {"mode": "fast"}])
def test_an_unknown_setting_is_refused(settings):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"no option 'fast'|True or False|no mode 'fast'"):
        torch.compile(lambda x: x + 1, backend="fusewright", **settings)(torch.ones(2))


def test_inductor_s_options_are_translated_or_ignored(randn, fresh_torch):
    assert parse({"triton.cudagraphs": True, "max-autotune": True, "coordinate_descent_tuning": False}) == parse(
        None, "max-autotune"
    )
    assert parse({"max_autotune": True, "tune": False, "triton.cudagraphs": False}, "reduce-overhead") == parse(None)
    for mode in torch._inductor.list_mode_options():
        assert mode == "lite" or parse(torch._inductor.list_mode_options(mode)) == parse(None, mode)

    def function(x):
        torch.manual_seed(3)
        return torch.compile(lambda x: F.dropout(x.sin()), **settings)(x) if settings else F.dropout(x.sin())

    x, settings = randn(8, 8), None
    want = function(x)
    ignored = {"epilogue_fusion": True, "shape_padding": False, "trace.enabled": True}
    for given in ({"mode": "lite"}, {"options": {"fallback_random": True, **ignored}}):
        settings = {"backend": "fusewright", **given}
        torch.testing.assert_close(function(x), want)
    options = {"max_autotune_gemm_backends": "TRITON", "guard_filter_fn": print, "post_grad_custom_post_pass": print}
    assert not fw.torch.explain(lambda x: x.repeat(8, 1) @ x, x, options=options).fallbacks
    assert "never called" in fresh_torch.pop()[0]
    with pytest.raises(fw.ArgumentError, match=r"Did you mean 'triton\.cudagraphs'"):
        fw.torch.explain(torch.sin, x, options={"triton.cudagraph": True})


# Each has its arguments' shapes. All of it, forward and backward, is ours.
OURS = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x + 1, [33], w, b), (5, 3, 33), (33,), (33,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, [64], w), (7, 64), (64,)),
    "group_norm": (lambda x, w, b: F.silu(F.group_norm(x, 3, w, b)), (2, 6, 5, 4), (6,), (6,)),
    "instance_norm": (lambda x, w: F.instance_norm(x, weight=w), (2, 3, 9), (3,)),
    "softmax": (lambda x: (x.softmax(0) * x, x.log_softmax(1), x.logsumexp(1)), (9, 70)),
    "cross_entropy": (lambda x: F.cross_entropy(x, torch.arange(9, device=x.device) % 4, ignore_index=3), (9, 50)),
    "cat and pad": (lambda x, y: F.pad(torch.cat([x, y.flip(0)], 1), (2, -1, 1, 0), value=3.0)[::2], (5, 4), (5, 3)),
    "reflection": (lambda x: (F.pad(x, (2, 3, 1, 0), "reflect"), F.pad(x, (2, -1, 0, 4), "replicate")), (2, 4, 5)),
    "max_pool": (lambda x: F.max_pool2d(x.relu(), 3, 2, 1, ceil_mode=True), (2, 3, 12, 9)),
    "wide pools": (lambda x: (F.max_pool2d(x, 5, 1, 2), F.avg_pool2d(x, 6, 1, 3, False, False)), (2, 9, 8)),
    "adaptive pools": (lambda x: (F.adaptive_avg_pool2d(x, (3, 11)), F.adaptive_max_pool2d(x, 2)), (2, 10, 7)),
    "cumsum": (lambda x: (x.cumsum(0), x.abs().cumsum(1)), (3, 300)),
    "rope": (lambda x, c: x * c + torch.cat([-x[..., 4:], x[..., :4]], -1) * c.sin(), (2, 3, 5, 8), (5, 8)),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", OURS)
@pytest.mark.sampled(3)
def test_an_op_and_its_backward_are_our_kernels(name, dynamic, randn):
    function, *shapes = OURS[name]
    agrees(function, *(randn(*shape, grad=True, dtype=torch.double) for shape in shapes), dynamic=dynamic)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("training", [True, False], ids=["training", "frozen"])
def test_batch_norm_updates_its_statistics(layout, training, randn):
    def function(x, w, b, mean, variance):
        return F.batch_norm(x, mean, variance, w, b, training, 0.3).tanh()

    x = (randn(4, 6, 5, 3) + 2).contiguous(memory_format=layout).requires_grad_()
    agrees(function, x, randn(6, grad=True), randn(6, grad=True), randn(6), randn(6).abs() + 1)


WRITES = {
    "through views": lambda x, y: (x[1].mul_(y[0]), x.T[2:].add_(1), x.sum(0))[2],
    "a swap": lambda x, y: (lambda old: (x.copy_(y), y.copy_(old)))(x.clone()),
    "a transposed self": lambda x, y: x.copy_(x.T.clone()) + y,
    "a read after a matmul": lambda x, y: (lambda old: (x.add_(1) @ y) + old)(x * 2),
    "the old value in a matmul": lambda x, y: (lambda old: (x.neg_(), old @ y))(x.clone()),
    "returned views": lambda x, y: (x.add_(y)[1:], x, y.T, (x + y).T[::2], y.expand(2, 4, 4)),
    "a mask": lambda x, y: (x.masked_fill_(y > 0, 2.0), y.__setitem__(x < 0, 1.0))[0],
    "equal results": lambda x, y: (x + y, x + y, x.clone(), x.contiguous(), x.float()),
    "a copy of the new value": lambda x, y: (x.add_(1).clone(), y.copy_(x * 2) * 1),
    "strides of memory": lambda x, y: (x.T * 2).as_strided((2, 2), (1, 2), 1) + y.diagonal()[:2],
    "another dtype": lambda x, y: x.copy_(y.half()).add_(y.double()),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_views_and_aliases(name, randn):
    agrees(WRITES[name], randn(4, 4), randn(4, 4).T, theirs=None)
    agrees(WRITES[name], randn(8, 5)[::2, 1:], randn(4, 4), theirs=None)


def test_arguments_that_share_memory(randn):
    base = randn(6, 4)
    agrees(lambda x, y: x.mul_(2) + y, base[:4], base[2:], theirs=None)
    agrees(lambda x, y: x.mul_(2) + y, base, base)


def test_a_saved_value_outlives_a_later_write_to_the_input(randn):
    def function(state, w):
        return ((state + 1) * w).sin(), state.add_(1)

    def twice(step, state, w):
        return step(state, w)[0] + step(state, w)[0]

    args, ours = [randn(5), randn(5, grad=True)], compiled(function)[0]
    assert_alike(observe(lambda *args: twice(ours, *args), args), observe(lambda *args: twice(function, *args), args))


def test_a_backward_recomputes_from_an_input_s_old_value(randn):
    def function(state, w):
        y = ((state.T + 1) * w).sin()
        state.mul_(2)
        return y

    agrees(function, randn(3, 3), randn(3, grad=True))


def test_a_later_backward_pass_may_retain_its_graph(randn):
    ours, x = torch.compile(lambda x: (x @ x).tanh().sum(), backend="fusewright"), randn(4, 4, grad=True)
    (want,) = torch.autograd.grad(ours(x), x)
    y = ours(x)
    for retains in (True, False):
        assert torch.equal(torch.autograd.grad(y, x, retain_graph=retains)[0], want)


def test_a_variance_far_from_zero(randn):
    """The reference is float64, since a GPU's eager kernel rounds each running mean to float32."""
    x = randn(5, 600) * 3 + 3000
    ours, explanation = compiled(lambda x: torch.std_mean(x * 2, 1))
    for got, want in zip(ours(x), torch.std_mean(x.double() * 2, 1), strict=True):
        torch.testing.assert_close(got, want.float(), rtol=2e-5, atol=0)
    assert not explanation.fallbacks
    agrees(lambda x: (x.half().float().var(1), x.double().var(1)), x / 16)


def test_inference_mode(randn):
    def function(x, y):
        x.exp()
        return x.mul_(2).softmax(0) + y[:, [299, 5]].sum()

    with torch.inference_mode():
        agrees(function, randn(4), randn(300, 300))


def test_an_update_in_place_keeps_its_layout(randn):
    agrees(lambda x, mask: (x * 2).masked_fill_(mask > 0, 1.0).exp(), randn(5, 6).T, randn(6, 5))


def test_a_number_that_eager_rejects_only_in_a_later_call():
    def function(x, value):
        return x.masked_fill(x > 1, value)

    ours = compiled(function, dynamic=True)[0]
    for value in (5, 300, 7):
        args = [torch.arange(4, dtype=torch.int8), value]
        assert_alike(observe(ours, args), observe(function, args))


def test_results_have_eager_s_strides(randn):
    def function(x, y):
        return x + y, y + x, x.sum(1), x.softmax(1), x.clone(), torch.cat([x, x], 1), x[:, :, ::2] * 2, x.amax(0)

    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    agrees(function, x, randn(5, 4, 3, 2).permute(3, 2, 1, 0))


UPDATES = {
    "index_copy": lambda cache, k, at: cache[1].index_copy_(1, at, k),
    "an index": lambda cache, k, at: cache.__setitem__((slice(1, 2), slice(None), at), k),
    "a slice": lambda cache, k, at: cache[1, :, 70:72].copy_(k),
    "two layers": lambda cache, k, at: [cache[layer].__setitem__((slice(None), at), k + layer) for layer in (0, 1)],
    "scatter": lambda cache, k, at: cache[0].scatter_(1, at[:1].view(1, 1, 1).expand(4, 1, 16), k[:, :1]),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_cache_update_moves_only_its_rows(name, randn, hardware):
    def step(cache, k, at, q):
        UPDATES[name](cache, k * 2, at)
        return torch.bmm(q, cache[1].mT), cache, cache[0, :, :9]

    cache, at = randn(2, 4, 1000, 16), torch.tensor([500, 3], device=hardware)
    explanation = agrees(step, cache, randn(4, 2, 16), at, randn(4, 1, 16), theirs={"bmm"}, options=LIBRARY)
    assert sum(kernel.bytes_moved for kernel in explanation.kernels) < cache.nbytes / 50


def test_varying_sizes_and_numbers_share_one_graph(randn):
    def function(x, w, gain, steps):
        y = F.layer_norm(x * gain, x.shape[-1:], w).transpose(0, 1).reshape(x.shape[1], -1)
        return (y[:, 1:].softmax(-1) / x.shape[0]).cumsum(1) + torch.arange(y.shape[1] - 1, device=x.device) * steps

    ours, explanation = compiled(function, dynamic=True, fullgraph=True)
    for rows, length, gain in [(3, 5, 0.5), (4, 17, 2.5), (9, 2, 1.5), (2, 300, 0.25)]:
        args = [randn(rows, length, 8, grad=True, dtype=torch.double), randn(8, dtype=torch.double), gain, rows + 10]
        assert_alike(observe(ours, args), observe(function, args))
    assert len(explanation._graphs) == 2 and not left(explanation)


def test_sizes_that_depend_on_values(randn):
    agrees(lambda x: (x[x > 0] * 2).sum() + x.nonzero().shape[0], randn(9, 4), theirs=None)


def test_control_flow_and_an_op_that_writes(randn):
    @torch.library.custom_op("fusewright_tests::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x += 1

    def function(x, y):
        before = x * 2
        bump(x)
        return before + torch.cond(y.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), [x * 3])

    agrees(function, randn(5), randn(3), theirs=None)


def test_a_backward_pass_is_outside_autocast(randn, hardware):
    def function(x):
        with torch.autocast(hardware, enabled=False):
            return x @ x

    def inside(function):
        return torch.autocast(hardware, torch.bfloat16)(function)

    args = [randn(16, 16, grad=True)]
    assert_alike(observe(inside(compiled(function)[0]), args), observe(inside(function), args))


def test_autocast(randn, hardware):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8)).to(hardware)
    names = list(trained(model).state_dict())

    def function(x, *parameters):
        with torch.autocast(hardware, torch.bfloat16):
            y = torch.func.functional_call(model, dict(zip(names, parameters, strict=True)), x)
            return y, F.cross_entropy(y, torch.arange(8, device=hardware))

    theirs = {"addmm", "mm", *["foreach_copy"] * (hardware == cast_batching._DEVICE)}
    agrees(
        function, randn(8, 16), *model.parameters(), theirs=theirs, options=LIBRARY, tolerance=TOLERANCE[torch.bfloat16]
    )


OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, 0.01, foreach=True, amsgrad=True),
    "Adam with a tensor for a rate": lambda p: torch.optim.Adam(p, torch.tensor(0.01), weight_decay=0.1),
    "SGD": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, foreach=True),
    "RMSprop": lambda p: torch.optim.RMSprop(p, centered=True, momentum=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(2)
def test_a_compiled_optimizer(name, randn):
    mine = [nn.Parameter(randn(*shape)) for shape in [(7, 5), (5,), (7, 5)]]
    theirs = copy.deepcopy(mine)
    step, explanation = compiled(OPTIMIZERS[name](mine).step)
    eager = OPTIMIZERS[name](theirs)
    for _ in range(3):
        for p, q in zip(mine, theirs, strict=True):
            p.grad = torch.randn_like(p)
            q.grad = p.grad.clone()
        step(), eager.step()
        torch.testing.assert_close(mine, theirs, rtol=2e-5, atol=2e-5)
    assert explanation.kernels and not left(explanation)


def test_dropout_follows_the_seed_and_is_fair(randn):
    ours, explanation = compiled(lambda x: (F.dropout(x, 0.3), F.dropout(x, 0.3)))
    x = (randn(500, 401).abs() + 1).requires_grad_()
    torch.manual_seed(1)
    (first, second), (later, _) = ours(x), ours(x)
    torch.manual_seed(1)
    assert torch.equal(ours(x)[0], first) and not left(explanation)
    masks = torch.stack([first, second, later, first.roll(1, 0), first.roll(1, 1)]).ne(0).flatten(1).double()
    assert (masks.mean(1) - 0.7).abs().max() < 0.005  # five deviations
    assert (masks.corrcoef().cpu() - torch.eye(5)).abs().max() < 0.012
    torch.testing.assert_close(first, x * (first != 0) / 0.7)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], (first != 0) / 0.7)


def test_a_dropout_rate_finer_than_16_bits_is_right_on_average():
    ours, x = compiled(lambda x: F.dropout(x, 0.3 / 2**16))[0], torch.ones(2**18)
    dropped = sum(int((ours(x) == 0).sum()) for _ in range(400))
    assert 250 < dropped < 710  # 480 are expected, and rounding the rate would give 0 and 1600


def test_dropout_that_is_off_is_no_copy(randn):
    assert not agrees(lambda x: (F.dropout(x, 0.0), F.dropout(x, 0.5, training=False).T), randn(3, 4)).kernels


@pytest.mark.parametrize("checkpointed", [False, True], ids=["saved", "recomputed"])
def test_an_option_gives_eager_s_random_numbers(checkpointed, randn):
    def block(x):
        return F.dropout(x.sin(), 0.4) * torch.rand_like(x)

    def function(x):
        return F.dropout(checkpoint(block, x, use_reentrant=False) if checkpointed else block(x), 0.2)

    def seeded(function):
        torch.manual_seed(5)
        return observe(function, [x])

    x = randn(40, 30, grad=True)
    assert_alike(
        seeded(torch.compile(function, backend="fusewright", options={"eager_random": True})), seeded(function)
    )


def test_a_checkpointed_dropout_is_recomputed_alike(randn):
    ours, explanation = compiled(lambda x: checkpoint(lambda x: F.dropout(x.exp(), 0.5), x, use_reentrant=False))
    x = randn(64, 33, grad=True)
    y = ours(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert 0.4 < (y == 0).float().mean() < 0.6 and not left(explanation)
    assert all("dropout_mask" in kernel.ops for kernel in explanation.kernels)


def test_layers_that_are_alike_are_planned_once(randn, hardware):
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.LayerNorm(8), nn.Linear(8, 8)))).to(hardware)
    with torch.no_grad():
        kernels = fw.torch.explain(model, randn(3, 8), options=LIBRARY).kernels
    assert len(kernels) == 4 and len(set(kernels)) == 1


def test_weights_that_start_on_an_odd_byte():
    memory = bytearray(4 * 999 + 1)
    x = torch.frombuffer(memory, dtype=torch.float32, offset=1).copy_(torch.randn(999))
    torch.testing.assert_close(compiled(lambda x: x.softmax(0))[0](x), x.softmax(0))


@pytest.mark.gpu
def test_a_compiled_step_can_be_captured_with_fresh_dropout():
    ours, x = compiled(lambda x: F.dropout(x.exp(), 0.5))[0], torch.randn(4096, device="cuda")
    ours(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    torch.testing.assert_close(y, x.exp() * 2 * (y != 0))
    assert 0.4 < ((y == 0) != (first == 0)).float().mean() < 0.6


@pytest.mark.parametrize(("dtype", "classes"), [(torch.float32, 300), (torch.bfloat16, 50257), (torch.float32, 128256)])
def test_cross_entropy_saves_no_copy_of_its_logits(hardware, dtype, classes):
    def loss(x, target, weight):
        return F.cross_entropy(x.float().view(-1, x.shape[-1]), target, weight, ignore_index=3)

    x = torch.randn(2, 4, classes, dtype=dtype, device=hardware, requires_grad=True)
    target, weight, saved = torch.arange(8, device=hardware), torch.rand(classes, device=hardware), []
    agrees(loss, x, target, weight)
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
        torch.compile(loss, backend="fusewright")(x, target, weight).backward()
    assert [kept.data_ptr() for kept in saved if kept.numel() >= x.numel()] == [x.data_ptr()]
    wide = x.detach().double().requires_grad_()
    F.cross_entropy(wide.view(-1, classes), target, weight.double(), ignore_index=3).backward()
    # Most of the gradient is tiny beside a target's, so each element answers for itself.
    torch.testing.assert_close(x.grad.double(), wide.grad, rtol=TOLERANCE[dtype], atol=0)


@pytest.mark.gpu
def test_an_optimizer_s_updates_share_launches():
    def step(weights, gradients):
        torch._foreach_add_(weights, torch._foreach_mul(gradients, -0.125))

    weights, gradients = ([torch.randn(n, device="cuda") for n in range(1000, 1600, 30)] for _ in range(2))
    assert len(agrees(step, weights, gradients).kernels) <= 2


def test_the_first_call_s_tensors_are_not_kept(randn):
    x = randn(64, 64, grad=True)
    y, ours = x * 2, torch.compile(lambda y: y.softmax(1), backend="fusewright")
    watched = weakref.ref(y.untyped_storage())
    ours(y).sum().backward()
    del y
    gc.collect()
    assert watched() is None


def test_a_warm_call_notices_other_layouts(randn):
    def function(x, y, scale):
        x.add_(y * scale)
        return (x.sum(0),)

    graph = make_fx(function, tracing_mode="fake")(randn(6, 8), randn(6, 8), torch.ones((), device=randn(1).device))
    ours, scale = fw.torch.backend(graph, [randn(6, 8), randn(6, 8), randn()]), randn()
    for x, y in [(randn(6, 8), randn(6, 8))] * 3 + [(randn(8, 6).t(), randn(6, 9)[:, 1:]), (randn(6, 8), randn(6, 8))]:
        twin = x.clone()
        torch.testing.assert_close((ours(x, y, scale), x), (function(twin, y, scale), twin))


def test_an_autocast_loss_saves_only_its_logits(hardware):
    def loss(x, target):
        return F.nll_loss(x.log_softmax(1).float(), target, ignore_index=3)

    x, target = torch.randn(9, 500, device=hardware).bfloat16().requires_grad_(), torch.arange(9, device=hardware)
    explanation = agrees(loss, x, target, tolerance=TOLERANCE[torch.bfloat16])
    assert any("cross_entropy_backward" in kernel.ops for kernel in explanation.kernels)


def test_an_activation_is_computed_again_rather_than_saved(randn):
    def function(x, w):
        h = x @ w
        return (0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * h.float() ** 3)))).to(x.dtype) @ w.t()

    saved, args = [], (randn(32, 8, grad=True, dtype=torch.bfloat16), randn(8, 64, grad=True, dtype=torch.bfloat16))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(function)[0](*args)
    assert [x.dtype for x in saved if x.numel() == 32 * 64] == [torch.bfloat16] * 2


def test_repeated_work_is_done_once_but_results_and_zeros_stay_apart(randn):
    def function(x):
        return (
            torch.special.bessel_j0(x) * 0.0 + torch.special.bessel_j0(x).sin(),
            x.abs() * 0.0,
            x.abs() * -0.0,
            x.cos(),
            x.cos(),
        )

    assert len(agrees(function, randn(9), theirs=["special_bessel_j0"]).fallbacks) == 1


def test_kernels_are_named_after_the_ops_that_tell_most(randn):
    (kernel,) = agrees(lambda x: F.gelu(((x.double() + 1) * 2 - x).neg().float() / 3).softmax(0), randn(9)).kernels
    assert kernel.name.startswith("fused_") and kernel.name.endswith("gelu_softmax") and "copy" not in kernel.name


def test_autocast_s_small_casts_share_a_call(hardware, monkeypatch):
    monkeypatch.setattr(cast_batching, "_DEVICE", hardware)
    model = nn.Sequential(*(layer for n in range(4) for layer in (nn.Linear(8 + n, 9 + n), nn.Tanh()))).to(hardware)

    def function(model, x):
        with torch.autocast(hardware, torch.bfloat16):
            loss = model(x).float().square().sum()
        return loss

    (ours, explanation), x = compiled(function, LIBRARY), torch.randn(6, 8, device=hardware)
    got, want = (torch.autograd.grad(run(model, x), list(model.parameters())) for run in (ours, function))
    torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2, check_stride=True)
    assert [fallback.op for fallback in explanation.fallbacks].count("foreach_copy") == 2


def test_a_write_to_a_saved_view_s_base_is_noticed(randn):
    x, w = randn(4, 6, grad=True), randn(5, 6, grad=True)
    y = compiled(lambda x, w: x @ w.t())[0](x, w)
    w.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("kind", ["batch", "group"])
@pytest.mark.sampled(2)
def test_a_norm_before_an_activation_saves_only_its_narrow_input(randn, kind, affine):
    def function(x, weight, bias, means, variances):
        weights = (weight, bias) if affine else (None, None)
        if kind == "group":
            return F.silu(F.group_norm(x.float(), 3, *weights))
        return F.silu(F.batch_norm(x.float(), means, variances, *weights, training=True), inplace=True)

    x, saved = randn(4, 6, 5, 7, grad=True, dtype=torch.float16), []
    args = x, randn(6, grad=True), randn(6, grad=True), randn(6), randn(6).abs()
    agrees(function, *args)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(function)[0](*args)
    assert [y.dtype for y in saved if y.numel() == x.numel()] == [torch.float16]
