"""Each framework's arrays go in without a copy, and its own kind comes out."""

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import fusewright as fw
from tests.support import assert_same, bfloat16, e4m3, normal


@pytest.fixture
def device(hardware):
    return hardware


@fw.jit
def masked_norm(x, mask, w, b):
    return fw.layer_norm(x * mask, w, b, eps=1e-3)


@fw.jit
def accumulate(total, x):
    total += x
    return total * 2


def eager_norm(x, mask, w, b):
    return F.layer_norm((x * mask).double(), w.shape, w.double(), b.double(), 1e-3).to(x.dtype)


@pytest.fixture
def place(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    torch.manual_seed(0)
    return device


def norm_inputs(place, dtype=torch.float32, rows=33):
    return [torch.randn(shape, device=place, dtype=dtype) for shape in ((rows, 1600), (rows, 1600), 1600, 1600)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_torch(place, dtype):
    args = norm_inputs(place, dtype)
    torch.testing.assert_close(masked_norm(*args), eager_norm(*args))  # also compares device and dtype
    assert fw.check(masked_norm, *args).error < 2 * torch.finfo(dtype).eps


def test_torch_results_keep_the_memory_format(place):
    x = torch.randn(2, 8, 5, 3, device=place).contiguous(memory_format=torch.channels_last)
    got = fw.relu(x)
    assert got.stride() == x.stride() and torch.equal(got, x.relu())


def test_a_parameter_gets_a_gradient_only_with_grad_mode_on(place):
    x, mask, w, b = norm_inputs(place)
    w = torch.nn.Parameter(w)
    with torch.no_grad():
        torch.testing.assert_close(masked_norm(x, mask, w, b), eager_norm(x, mask, w, b))
    got, want = (torch.autograd.grad(norm(x, mask, w, b).sum(), w) for norm in (masked_norm, eager_norm))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)  # although the plan was warm


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tangent_is_not_dropped():
    with forward_ad.dual_level():
        assert torch.equal(fw.negative(torch.ones(2)), -torch.ones(2))
        with pytest.raises(fw.ArgumentError, match="tangent"):
            fw.negative(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_the_lazy_negative_bit(place):
    z = torch.randn(50, dtype=torch.complex64, device=place)
    imaginary = z.imag.clone()
    assert z.conj().imag.is_neg()
    assert torch.equal(fw.add(z.imag, 1), imaginary + 1)
    assert torch.equal(fw.add(z.conj().imag, 1), 1 - imaginary)
    accumulate(z.conj().imag, torch.ones(50, device=place))
    assert torch.equal(z.imag, imaginary - 1)


def test_a_write_bumps_the_version_counter_once_and_check_writes_nothing(place):
    total, x = torch.zeros(40, device=place), torch.ones(40, device=place)
    loss = (torch.ones(40, device=place, requires_grad=True) * total).sum()
    fw.check(accumulate, total, x)
    accumulate.plan(total, x)
    assert total._version == 0 and not total.any()
    assert torch.equal(accumulate(total, x), x * 2) and torch.equal(total, x)
    assert (total._version, x._version) == (1, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(accumulate(x.clone(), x), x * 4)


@pytest.mark.filterwarnings("ignore:.*MaskedTensors")
def test_tensors_without_plain_memory_are_refused():
    for x in (
        torch.ones(3, device="meta"),
        torch.eye(3).to_sparse(),
        torch.masked.masked_tensor(torch.ones(2), torch.ones(2) > 0),
    ):
        with pytest.raises(fw.ArgumentError):
            fw.exp(x)


def test_numpy_s_narrow_floats():
    x = normal(7, 40, dtype=bfloat16)
    assert_same(fw.multiply(x, x), x * x)
    assert_same(fw.astype(x, e4m3), x.astype(np.float32).astype(e4m3))


def test_numpy_arrays_without_whole_native_elements():
    records = np.zeros(30, [("flag", "u1"), ("value", "f4")])
    for x in (records["value"], np.zeros(30, ">f4"), np.frombuffer(bytearray(121), np.float32, offset=1)):
        x[...] = normal(30)
        assert_same(accumulate(x, normal(30, seed=1)), (normal(30) + normal(30, seed=1)) * 2)
        assert_same(x.astype(np.float32), normal(30) + normal(30, seed=1))
    with pytest.raises(fw.ArgumentError, match="mask"):
        fw.exp(np.ma.ones(3))


def test_other_dlpack_arrays():
    xp, values = array_api_strict, normal(5, 8)
    x = xp.asarray(values.copy())
    got = accumulate(x, x[::-1, :] * 1)
    assert type(got) is type(x)
    assert_same(np.from_dlpack(got), (values + values[::-1]) * 2)
    assert_same(np.from_dlpack(fw.negative(x.T)), -(values + values[::-1]).T)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_jax(device, dtype):
    if device == "cuda" and jax.default_backend() == "cpu":
        pytest.skip("this JAX was built without CUDA")
    (where, *_), values = jax.devices(device), normal(300, 64, dtype=dtype)
    function = fw.jit(lambda x: ((x * x).T, fw.argmax(x, axis=1)))
    results = [
        function(jax.device_put(values, where) * step) for step in (1, 2, 4, 8)
    ]  # each operand is dropped at once
    for step, (squares, places) in zip((1, 2, 4, 8), results, strict=True):
        assert isinstance(squares, jax.Array) and squares.devices() == {where}
        assert_same(np.asarray(squares + 0), (values * values * dtype(step * step)).T)
        assert_same(np.asarray(places), values.argmax(1))
    with pytest.raises(fw.ArgumentError, match="read-only"):
        fw.put(results[0][0], 0, 1.0, axis=0)
    with pytest.raises(fw.ArgumentError, match=r"jax\.jit"):
        jax.jit(fw.exp)(values)


@pytest.mark.gpu
def test_jax_and_our_kernels_wait_for_each_other():
    """The arrays are large, so that whichever side started early would still find the other at work."""
    if jax.default_backend() == "cpu":
        pytest.skip("this JAX was built without CUDA")
    x, function = jnp.zeros(2**27), fw.jit(lambda x: x + 1)
    for _ in range(12):
        x = function(x)[::-1] + 1
    assert float(x.min()) == float(x.max()) == 24


@pytest.mark.gpu
def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    values = normal(2000, 500)
    with cupy.cuda.Stream(non_blocking=True):
        total = cupy.asarray(values)
        got = accumulate(total[::-1], total.T.copy().T * 2)
        assert isinstance(got, cupy.ndarray)
        assert_same(got.get(), (values[::-1] + values * 2) * 2)
        assert_same(total.get(), values + values[::-1] * 2)
        assert fw.check(fw.softmax, total).error < 1e-6


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return "cuda"


@pytest.mark.gpu
def test_a_warm_call_is_queued_on_the_current_stream_without_waiting(gpu):
    args, stream = norm_inputs(gpu), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda.synchronize()
        masked_norm(*args)
        args[0].normal_()
        torch.cuda._sleep(1_000_000_000)
        args[0].normal_()
        got = masked_norm(*args)
        assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(got, eager_norm(*args))


@pytest.mark.gpu
def test_a_captured_call_replays_on_new_data(gpu):
    @fw.jit
    def step(cache, slot, x, mask, w, b):
        y = masked_norm(x, mask, w, b)
        cache[slot] = y.sum(0)  # several kernels, with memory between them
        return y

    cache, slot, args = (
        torch.zeros(4, 1600, device=gpu),
        torch.zeros((), dtype=torch.long, device=gpu),
        norm_inputs(gpu, rows=700),
    )
    step(cache, slot, *args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step(cache, slot, *args)
    for position in (3, 1):
        slot.fill_(position)
        for arg in args:
            arg.normal_()
        graph.replay()
        torch.testing.assert_close(y, eager_norm(*args))
        torch.testing.assert_close(cache[position], y.double().sum(0).float(), rtol=1e-5, atol=1e-3)
    assert not cache[2].any()


@pytest.mark.gpu
def test_mixed_devices_are_refused(gpu):
    with pytest.raises(fw.ArgumentError, match="cuda:0 and cpu"):
        fw.add(torch.ones(3, device=gpu), torch.ones(3))


@pytest.mark.huge
def test_more_than_two_billion_elements(place):
    rows, columns = 2**21 + 3, 1024
    x = torch.zeros(rows, columns, dtype=torch.int8, device=place)
    x[-2, 5], x[2**21, 7] = 3, 4
    add_one = fw.jit(lambda v: v.__iadd__(1))
    add_one(x[:4])  # a plan with narrow indices, which the next call must not reuse
    add_one(x)
    assert x[[0, 4, -2, -1], 5].tolist() == [2, 1, 4, 1]
    assert fw.sum(x, axis=1)[-3:].tolist() == [columns + 4, columns + 3, columns]
    assert fw.sum(x).item() == (rows + 4) * columns + 7
    assert fw.argmax(x).item() == 2**31 + 7
