"""Where Dynamo or AOTAutograd would depart from eager: mostly, in what may change from one call to the next."""

import collections
import contextlib
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.runtime import memory
from fusewright.torch import aot
from fusewright.torch.runtime import region
from tests.torch.support import agrees, assert_alike, compiled, observe

pytestmark = pytest.mark.usefixtures("fresh_torch")


def outcome(function, *args):
    try:
        return function(*args)
    except RuntimeError as error:
        return type(error), str(error)


def same_on_views(ours, function, views, hardware):
    """Calls both on the same views of two copies of some memory."""
    mine = torch.randn(48, device=hardware)
    theirs = mine.clone()
    torch.testing.assert_close((ours(*views(mine)), mine), (function(*views(theirs)), theirs))


SHARINGS = {
    "separate": lambda m: (m[:6], m[30:36].clone()),
    "adjacent": lambda m: (m[:6], m[6:12]),
    "ahead": lambda m: (m[:6], m[2:8]),
    "behind": lambda m: (m[5:11], m[1:7]),
    "alike": lambda m: (m[3:9], m[3:9]),
    "through DLPack": lambda m: (m[:6], torch.from_dlpack(m[4:10])),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", ["separate", "ahead", "through DLPack"])
def test_inputs_may_share_memory_in_another_way_on_each_call(first, dynamic, hardware, fresh_torch):
    def function(a, b):
        return a.mul_(3) + b

    ours, _ = compiled(function, dynamic=dynamic)
    for name in (first, *SHARINGS, first):
        same_on_views(ours, function, SHARINGS[name], hardware)
    assert all("shares memory" in reason for _, reason in fresh_torch)
    fresh_torch.clear()


def test_longer_inputs_at_the_same_addresses_may_overlap(hardware, fresh_torch):
    def function(a, b):
        return a.add_(1) * b

    ours, mine = compiled(function, dynamic=True)[0], torch.randn(20, device=hardware)
    theirs = mine.clone()
    ours(torch.randn(3, device=hardware), torch.randn(3, device=hardware))
    for n in (4, 5, 6, 9):
        torch.testing.assert_close(ours(mine[:n], mine[6 : 6 + n]), function(theirs[:n], theirs[6 : 6 + n]))
        assert len(fresh_torch) == (n > 6)
    fresh_torch.clear()


@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m[:6], m[6:12], m[8:14]),  # only those that are read overlap
        lambda m: (m[0:18:3], m[1:19:3], m[2:20:3]),
        lambda m: (m[:6], m[2:8], m[40:46]),
    ],
)
def test_inputs_that_keep_their_way_of_sharing_stay_compiled(views, hardware):
    def function(a, b, c):
        return a.mul_(3) + b * c

    ours, _ = compiled(function)
    for _ in range(3):
        same_on_views(ours, function, views, hardware)


def test_an_input_and_its_view_stay_compiled_at_every_size(hardware):
    def function(a, b):
        return a.mul_(3).sum(1) + b

    ours, _ = compiled(function, dynamic=True)
    for rows in (5, 7, 11):
        mine = torch.randn(rows, 4, device=hardware)
        theirs = mine.clone()
        torch.testing.assert_close((ours(mine, mine[:, 0]), mine), (function(theirs, theirs[:, 0]), theirs))


def test_an_overlap_in_training_reaches_the_gradient(hardware, fresh_torch):
    def function(a, b):
        return a.mul_(3).sin() + b

    def step(function, x, start):
        y = x * 2
        return torch.autograd.grad(function(y[:4], y[start : start + 4]).sum(), x)

    ours, x = compiled(function)[0], torch.randn(8, device=hardware, requires_grad=True)
    for start in (4, 2, 4):
        torch.testing.assert_close(step(ours, x, start), step(function, x, start))
    fresh_torch.clear()


def test_many_tensors_in_one_buffer_are_not_compared_in_pairs(monkeypatch):
    def function(xs, ys):
        torch._foreach_add_(xs, ys)

    compared = []
    monkeypatch.setattr(memory, "overlap", lambda *pair: compared.append(pair))
    ours, _ = compiled(function)
    for _ in range(2):
        flat = torch.randn(2, 20, 8)
        want = flat.sum(0)
        ours(list(flat[0]), list(flat[1]))
        torch.testing.assert_close(flat[0], want)
    assert not compared


def test_a_write_to_an_inference_tensor_needs_inference_mode(hardware, fresh_torch):
    def function(x, y):
        x[1:].mul_(2)
        return x + y

    def inside(x, y):
        with torch.inference_mode():
            x.add_(y)

    def calls(function):
        found = []
        for is_inference, mode in [(False, torch.inference_mode), (True, torch.no_grad), (True, torch.inference_mode)]:
            for _ in range(2):
                with torch.inference_mode(is_inference):
                    x = torch.arange(4.0, device=hardware)
                with mode():
                    result = outcome(function, x, torch.ones(4, device=hardware))
                found.append((result.tolist() if torch.is_tensor(result) else result, x.tolist()))
        return found

    assert calls(compiled(function)[0]) == calls(function)
    assert not fresh_torch
    assert calls(compiled(inside)[0]) == calls(inside)
    fresh_torch.clear()  # AOTAutograd cannot trace that one


UPDATES = {
    "add": lambda a, b: torch._foreach_add_(a, b, alpha=0.5),
    "mul by numbers": lambda a, b: torch._foreach_mul_(a, [2.0, -3.0, 0.5]),
    "mul by an entry's element": lambda a, b: torch._foreach_mul_(a, a[0].sum()),
    "by keyword": lambda a, b: torch._foreach_sub_(self=a, other=b),
    "sin": lambda a, b: torch._foreach_sin_(a),
    "copy": lambda a, b: torch._foreach_copy_(a, b),
    "addcmul": lambda a, b: torch._foreach_addcmul_(a, b, b, [0.1, 0.2, 0.3]),
    "lerp by tensors": lambda a, b: torch._foreach_lerp_(a, b, b),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_foreach_updates_one_entry_after_another(name):
    """On a GPU, eager's entries race."""

    def function(x, y, z):
        UPDATES[name]([x, y, x], [y, x, y])
        w = z * 2
        UPDATES[name]([w[:4], w[2:6], w[6:]], [y, y, x])
        return w

    agrees(function, torch.randn(4), torch.randn(4), torch.randn(10), theirs=None)


def test_a_fused_optimizer_updates_one_entry_after_another():
    def function(*tensors):
        x, g, mean, square, most, step = ([tensor, tensor] for tensor in tensors)
        settings = {"lr": 0.5, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.1, "eps": 1e-6}
        torch._fused_adam_(x, g, mean, square, most, step, **settings, amsgrad=True, maximize=False)

    agrees(function, *(torch.rand(4) for _ in range(5)), torch.tensor(3.0), theirs=None)


def test_a_lerp_that_dynamo_rewrote_is_right_or_refused(fresh_torch):
    def twice(x, y):
        torch._foreach_lerp_([x, x], [y, y], 0.3)

    args = torch.randn(4), torch.randn(4)
    assert_alike(observe(compiled(twice)[0], args), observe(twice, args))
    fresh_torch.clear()
    weight = torch.tensor(0.3)  # torch 2.14 rewrites the call only for a tensor
    ours, _ = compiled(lambda x, y, z: torch._foreach_lerp_([x, y], [z, z], weight))
    ours(*torch.randn(3, 4))
    x = torch.zeros(6)
    with pytest.raises(fw.ArgumentError, match="_foreach_lerp_"):
        ours(x[:4], x[2:], torch.ones(4))
    assert not x.any()


def test_the_calls_that_dynamo_takes_apart_are_whole_again(hardware):
    def function(x, large, small):
        return [
            x.clone().addcmul_(large, large, value=0.001),
            x.clone().addcdiv_(large, small, value=0.001),
            torch.addcdiv(x, large, small, value=0.001),
            (large * -200).add_(large, alpha=300),
            x.clone().add_(large * large * 0.001),  # these overflow in eager too
            torch.add(x, torch.mul(torch.div(large, small), 0.001)),
        ]

    x = torch.rand(64, device=hardware).half()  # whole vectors, since the tail of an eager loop rounds otherwise
    agrees(function, x, x * 20 + 260, x / 1000 + 0.001)
    integers = torch.ones(3, dtype=torch.int64, device=hardware)
    agrees(lambda x: torch.addcdiv(x, x, x, value=2), integers, theirs=None)


def test_a_product_of_no_terms_ignores_its_scale(hardware):
    def function(c, a, b):
        found = []
        for alpha, beta in [(math.inf, 1), (math.nan, 0.5), (1, 1), (0, 0), (2, 0)]:
            scales = {"alpha": alpha, "beta": beta}
            found += [torch.addmm(c, a[0], b[0], **scales), torch.baddbmm(c, a, b, **scales)]
            found += [torch.addmv(c[0], a[0], b[0, :, 0], **scales), torch.addbmm(c, a, b, **scales)]
        return [-x for x in found]

    c = torch.tensor([[1.5, -0.0], [math.nan, -2.0]], device=hardware)
    for a in (torch.ones(3, 2, 0, device=hardware), torch.full((3, 2, 1), math.nan, device=hardware)):
        agrees(function, c, a, a.mT.clone(), theirs=None, options={"library_calls": False})


MODES = [(mode, rank) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)]
MODES += [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]


@pytest.mark.parametrize(("mode", "rank"), MODES)
@pytest.mark.sampled(5)
def test_a_resize_is_eager_s_at_every_size(mode, rank, hardware):
    def function(x):
        corners = {"align_corners": True} if "linear" in mode else {}
        return [
            F.interpolate(x, scale_factor=(1.15, 1.75, 2.1)[:rank], mode=mode),
            F.interpolate(x, size=[n + 2 for n in x.shape[2:]], mode=mode, **corners),
        ]

    ours, explanation = compiled(function, dynamic=True, fullgraph=True)
    for n in (4, 9):
        x = torch.randn(2, 3, *range(n, n + rank), device=hardware, requires_grad=True)
        assert_alike(observe(ours, [x]), observe(function, [x]))
    assert len(explanation._graphs) == 2, "it was compiled again"


def test_a_resize_is_eager_s_wherever_it_is_called(hardware):
    layer = nn.Upsample(scale_factor=1.2)

    def function(x):
        smooth = F.interpolate(x, scale_factor=0.7, mode="bilinear", antialias=True)
        return checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False), smooth

    x = torch.randn(2, 3, 4, 11, device=hardware).contiguous(memory_format=torch.channels_last)
    for dynamic, needs_grad in [(False, False), (True, True)]:
        agrees(function, x.requires_grad_(needs_grad), theirs=None, dynamic=dynamic)
    agrees(torch.vmap(lambda x: layer(x) * 2), x.detach()[None], theirs=None)


def noisy(x):
    """Each result is its own gradient times x."""
    flat = x.view(1, 1, -1, 8)
    weights = F.scaled_dot_product_attention(flat.detach(), flat.detach(), flat.detach(), dropout_p=0.5)
    factors = torch.rand_like(x), torch.randn(x.shape, device=x.device), torch.bernoulli(torch.full_like(x, 0.5))
    return F.dropout(x, 0.5), F.dropout1d(x, 0.5), weights.view_as(x) * x, *(x * factor for factor in factors)


@pytest.mark.parametrize(
    ("settings", "options", "checkpoints"),
    [
        ({"activation_memory_budget": 0.0}, {}, False),
        ({"activation_memory_budget": 0.0}, {"eager_random": True}, False),
        ({"activation_memory_budget": 0.05}, {}, False),
        ({"aggressive_recomputation": True}, {}, False),
        ({"activation_memory_budget": 0.0}, {}, True),
        ({}, {}, True),
    ],
)
def test_a_backward_pass_has_the_forward_pass_s_random_numbers(settings, options, checkpoints, hardware):
    def function(x):
        return sum(checkpoint(noisy, x, use_reentrant=False) if checkpoints else noisy(x))

    x = (torch.rand(16, 8, device=hardware) + 1).requires_grad_()
    ours, _ = compiled(function, options, fullgraph=True)
    with torch._functorch.config.patch(settings):
        first, second = ours(x), ours(x)
        assert not torch.equal(first, second)
        for y in (first, second):
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0] * x, y)


class NoisyGradient(torch.autograd.Function):
    """Only its backward pass needs the random numbers that its forward pass draws."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.rand_like(x))
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def test_random_numbers_are_drawn_in_the_forward_pass_even_if_only_the_backward_needs_them(hardware):
    gradients = []
    for function in (NoisyGradient.apply, compiled(lambda x: NoisyGradient.apply(x), fullgraph=True)[0]):
        x = torch.ones(16, device=hardware, requires_grad=True)
        torch.manual_seed(0)
        y = function(x)
        torch.manual_seed(1)
        gradients += torch.autograd.grad(y.sum(), x)
    assert torch.equal(*gradients)


class Both(torch.autograd.Function):
    """Eager gives it zeros for an unused output, and its backward is not linear."""

    @staticmethod
    def forward(_, x):
        return x * 2, x * 3

    @staticmethod
    def backward(_, first, second):
        return (first + 1) * second + first.cos()


def heads(x, w, v):
    first, second = (x * w).chunk(2)
    return x.sqrt(), None, (x @ v).log(), torch.cat([first.sqrt(), second]), second.exp()[1:], *Both.apply(w)


def across_a_break(x, w, v):
    root = (x * v).sqrt()
    torch._dynamo.graph_break()
    return root * 2, x * w


def gradients(function, args, used):
    args = [x.detach().requires_grad_() for x in args]
    results = function(*args)
    sum(results[at].sum() for at in used).backward()
    return [x.grad for x in args]


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unused_output_adds_nothing_to_the_gradients(dynamic, hardware):
    x, w, v = torch.rand(3, 6, device=hardware)
    x[1] = 0
    for function, uses in [
        (heads, [[4], [2], [5], [6, 4], [0, 2, 3, 4, 5, 6], [4]]),
        (across_a_break, [[1], [0], [1]]),
    ]:
        ours, _ = compiled(function, dynamic=dynamic)
        for used in uses:
            want = gradients(function, (x, w, v), used)
            torch.testing.assert_close(gradients(ours, (x, w, v), used), want, equal_nan=True)


def test_an_unused_output_that_feeds_the_loss_gets_no_array_of_zeros(hardware, monkeypatch):
    def function(x):
        logits = x.sin()
        return logits.square().sum(), logits

    x, strides = torch.randn(7, 9, device=hardware, requires_grad=True), []
    loss, _ = torch.compile(function, backend="fusewright")(x)
    monkeypatch.setattr(region, "observers", [lambda _, args: strides.extend(x.stride() for x in args)])
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], (2 * x).sin())
    assert (0, 0) in strides


def test_an_unused_output_of_one_op_and_a_hook_behind_an_unused_output(hardware):
    def function(x, w):
        return *torch.linalg.eigh(x), w.sqrt()

    def calls(function):
        x, w = (torch.eye(3, device=hardware, requires_grad=True) for _ in range(2))  # equal eigenvalues
        w.register_hook(lambda gradient: gradient * 2)
        function(x, w)[0].sum().backward()
        unused = w.grad
        function(x, w)[2].sum().backward()
        return x.grad, unused, w.grad

    torch.testing.assert_close(calls(compiled(function)[0]), calls(function))


def test_an_unused_output_where_the_compiled_function_calls_backward(hardware):
    def step(x):
        unused, used = x.sqrt(), x.sin()
        torch._dynamo.graph_break()
        used.sum().backward()
        return unused

    x = torch.zeros(3, device=hardware, requires_grad=True)
    compiled(step)[0](x)
    torch.testing.assert_close(x.grad, x.cos())


def test_backward_passes_of_one_call_may_use_different_outputs(hardware):
    def function(x, state):
        state.add_(1)
        return x.sqrt(), x.sin()

    x = torch.tensor([0.0, 4.0], device=hardware, requires_grad=True)
    state = torch.zeros(2, device=hardware)
    pairs = list(zip(compiled(function)[0](x, state), function(x, state), strict=True))
    for pair in (*pairs, *pairs):
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in pair))


def test_an_output_that_is_only_passed_on_needs_no_second_backward_graph(hardware, monkeypatch):
    def function(x, target):
        logits = x * 2
        return F.cross_entropy(logits, target), logits.view(-1)

    programs, program = [], aot.Program
    monkeypatch.setattr(aot, "Program", lambda *args: programs.append(args) or program(*args))
    x, target = torch.randn(4, 5, device=hardware, requires_grad=True), torch.arange(4, device=hardware)
    found = [torch.autograd.grad(f(x, target)[0], x) for f in (compiled(function)[0], function)]
    torch.testing.assert_close(*found)
    assert len(programs) == 2


def test_autocast_that_begins_after_the_forward_pass_changes_nothing(hardware):
    def function(x, w):
        return ((x @ w).sin() @ w).sum()

    args = [torch.randn(8, 8, device=hardware, requires_grad=True) for _ in range(2)]
    y = compiled(function)[0](*args)
    with torch.autocast(hardware):
        got = torch.autograd.grad(y, args)
    torch.testing.assert_close(got, torch.autograd.grad(function(*args), args), rtol=1e-4, atol=1e-4)


def test_a_second_derivative_is_refused_and_not_dropped(hardware):
    x = torch.randn(5, device=hardware, requires_grad=True)
    (slope,) = torch.autograd.grad(compiled(lambda x: x.exp().sum())[0](x), x, create_graph=True)
    torch.testing.assert_close(slope, x.exp())
    with pytest.raises(RuntimeError, match="double backward"):
        (slope.square().sum() + x.sum()).backward()


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_sign_of_a_zero_argument_is_kept(dynamic, hardware):
    holder = nn.Module()

    def function(x, number, pair):
        return 1 / (x * number), x.copysign(pair[1]), 1 / (x * holder.scale), x * math.copysign(2, pair[0])

    ours, x = compiled(function, dynamic=dynamic)[0], torch.rand(3, device=hardware) + 1
    for zeros in ["++++", "-+++", "+-++", "++-+", "+++-", "++++"]:
        number, *pair, holder.scale = (float(f"{sign}0") for sign in zeros)
        torch.testing.assert_close(ours(x, number, tuple(pair)), function(x, number, tuple(pair)))


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_sign_of_a_zero_is_kept_once_the_argument_has_varied(dynamic, hardware):
    for function in (lambda x, z: 1 / (x * z), lambda x, z: 1 / torch.full_like(x, z), lambda x, z: x.copysign(z)):
        torch.compiler.reset()
        ours, x = compiled(function, dynamic=dynamic)[0], torch.rand(3, device=hardware) + 1
        for number in (1.5, -0.0, 0.0, -0.0):
            torch.testing.assert_close(ours(x, number), function(x, number))
    assert not torch._dynamo.config.specialize_float


@pytest.mark.parametrize("rows", [1, 300])
def test_an_outer_product_is_exact_under_tf32(rows, hardware):
    ours, _ = compiled(torch.bmm, {"library_calls": False})
    a, b = torch.randn(32, 64, 1, device=hardware), torch.randn(32, 1, rows, device=hardware)
    with precision("tf32"):
        assert torch.equal(ours(a, b), a * b)


@contextlib.contextmanager
def precision(name):
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [x.fp32_precision for x in settings]
    try:
        for x in settings:
            x.fp32_precision = name
        yield
    finally:
        for x, old in zip(settings, before, strict=True):
            x.fp32_precision = old


@pytest.mark.gpu
@pytest.mark.parametrize("product", [F.conv2d, torch.matmul])
def test_tf32_that_is_turned_off_later_is_off(product):
    def function(x, w):
        return product(x, w) * 2

    x, w = (
        torch.randn(16, 16, n, n, device="cuda", requires_grad=True) for n in (32, 3 if product is F.conv2d else 32)
    )
    exact = function(x.double(), w.double())
    slope = torch.randn_like(exact, dtype=torch.float32)
    wants = exact, *torch.autograd.grad(exact, (x, w), slope.double())
    ours, _ = compiled(function, {"library_calls": False})
    for forward, backward in [("tf32", "tf32"), ("tf32", "ieee"), ("ieee", "ieee")]:
        with precision(forward):
            y = ours(x, w)
        with precision(backward):
            found = y, *torch.autograd.grad(y, (x, w), slope)
        for name, got, want in zip((forward, backward, backward), found, wants, strict=True):
            error = (got - want).norm() / want.norm()
            assert error < (1e-5 if name == "ieee" else 1e-2)


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x + y).sin(),
        lambda x, y: {"sum": x + y, "more": [x.cos(), None, (y * 2, 3)]},
        lambda x, y: Pair(x + y, None),
        lambda x, y: [x + y, None],
        lambda x, y: ((x + y).max(0), y * 2),
        lambda x, y: (x.mul_(y), None)[1],
    ],
)
@pytest.mark.parametrize("tracer", ["make_fx", "symbolic_trace"])
def test_a_graph_of_one_s_own_may_return_any_structure(function, tracer, hardware, caplog):
    x, y = torch.randn(2, 5, device=hardware)
    graph = make_fx(function)(x.clone(), y) if tracer == "make_fx" else torch.fx.symbolic_trace(function)
    code = graph.code
    with caplog.at_level("INFO", "fusewright"):
        ours = fw.torch.backend(graph, [x.clone(), y])
    twin = x.clone()
    got, want = ours(x, y), graph(twin, y)
    assert torch.utils._pytree.tree_structure(got) == torch.utils._pytree.tree_structure(want)
    torch.testing.assert_close((got, x), (want, twin))
    assert "  kernel" in caplog.text and graph.code == code


@dataclasses.dataclass
class Box:
    content: torch.Tensor


def test_a_graph_that_returns_an_unknown_class_runs_in_eager(fresh_torch):
    ours, x = fw.torch.backend(torch.fx.symbolic_trace(lambda x: Box(x.sin())), [torch.ones(3)]), torch.randn(3)
    torch.testing.assert_close(ours(x).content, x.sin())
    assert "Box" in fresh_torch.pop()[1]


def test_an_exported_module_is_compiled(hardware, caplog):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.GELU()).to(hardware).eval()
    x = torch.randn(5, 4, device=hardware)
    with caplog.at_level("INFO", "fusewright"):
        ours = fw.torch.backend(torch.export.export(model, (x,)).module(), [x])
    torch.testing.assert_close(ours(x), model(x))
    assert "  kernel" in caplog.text
