"""The fused loss against PyTorch's in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops import losses
from tests.support import bfloat16, call, cuda_plan, integers, normal


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(losses, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(losses, "_TILE", 32)


def arguments(dtype=np.float32):
    targets = integers(2, 25, low=0, high=70)
    targets[0, 3] = targets[1, 20:] = -100
    return normal(2, 25, 16, dtype=dtype), normal(70, 16, dtype=dtype), normal(70, dtype=dtype), targets


def expected(x, weight, bias, targets, g, **options):
    tensors = [torch.tensor(item.astype(np.float64), requires_grad=True) for item in (x, weight, bias)]
    loss = F.cross_entropy(F.linear(*tensors).flatten(0, 1), torch.tensor(targets).flatten(), **options)
    return [loss.detach().numpy(), *torch.autograd.grad(loss, tensors, torch.tensor(g).reshape(loss.shape))]


def with_gradients(x, weight, bias, targets, g, **options):
    loss, pullback = fw.vjp(lambda x, w, b: fw.linear_cross_entropy(x, w, targets, b, **options), x, weight, bias)
    return loss, *pullback(g)


def test_loss_and_gradients_in_chunks(hardware, small_chunks):
    args, g = arguments(), normal(2, 25)
    got = call(hardware, lambda *args: with_gradients(*args, reduction="none"), *args, g)
    for found, want in zip(got, expected(*args, g, reduction="none"), strict=True):
        np.testing.assert_allclose(found.reshape(want.shape), want, atol=2e-5)


@pytest.mark.gpu
def test_bfloat16_at_a_vocabulary_s_size():
    x, weight, bias = (
        normal(2, 600, 256, dtype=bfloat16),
        normal(20011, 256, dtype=bfloat16, scale=0.1),
        normal(20011, dtype=bfloat16),
    )
    args, g = (x, weight, bias, integers(2, 600, low=0, high=20011)), np.array(2, np.float32)
    for found, want in zip(call("cuda", with_gradients, *args, g), expected(*args, g), strict=True):
        assert np.linalg.norm(found.astype(np.float64) - np.asarray(want)) < 1e-2 * np.linalg.norm(want)


def test_autograd_saves_what_is_expensive_to_compute_again(hardware):
    *floats, targets = (torch.tensor(item, device=hardware) for item in arguments())
    x, weight, bias = (item.requires_grad_() for item in floats)
    loss = fw.linear_cross_entropy(x, weight, targets.clamp(min=5), bias, ignore_index=5)
    assert [tuple(saved.shape) for saved in loss.grad_fn.saved_tensors[4:]] == [(50, 1), (50, 1), (50, 16)]
    want = F.cross_entropy(F.linear(x, weight, bias).flatten(0, 1), targets.clamp(min=5).flatten(), ignore_index=5)
    torch.testing.assert_close(
        [loss, *torch.autograd.grad(3 * loss, floats)], [want, *torch.autograd.grad(3 * want, floats)]
    )


def peak_bytes(plan):
    """Of all that the plan allocates."""
    executable, sizes = plan._executable, {}
    for buffer in (*executable.outputs, *executable.temporaries):
        uses = [at for at, launch in enumerate(executable.launches) if buffer in launch.code.buffers]
        end = len(executable.launches) if buffer in executable.outputs else uses[-1] + 1
        for at in range(uses[0], end):
            sizes[at] = sizes.get(at, 0) + executable.guards.value(buffer.size) * buffer.dtype.itemsize
    return max(sizes.values())


def test_the_logits_are_never_all_held():
    x, weight, targets = np.empty((4096, 2048), bfloat16), np.empty((16384, 2048), bfloat16), np.empty(4096, np.int64)
    plan = cuda_plan(
        lambda x, w, t: fw.vjp(lambda x, w: fw.linear_cross_entropy(x, w, t), x, w)[1](fw.ones(())), x, weight, targets
    )
    assert peak_bytes(plan) < x.nbytes + 1.2 * weight.nbytes < 4096 * 16384 * 2
    assert peak_bytes(cuda_plan(fw.linear_cross_entropy, x, weight, targets)) < 0.6 * weight.nbytes
    assert len({kernel.source for kernel in plan.kernels}) < len(plan.kernels) / 2


def test_refusals():
    x, weight, bias, targets = arguments()
    with pytest.raises(fw.OutOfRangeError):
        fw.linear_cross_entropy(x, weight, targets, bias, ignore_index=0)
    with pytest.raises(fw.ShapeError, match=r"\(2, 25, 16\), \(16, 70\)"):
        fw.linear_cross_entropy(x, weight.T, targets)
    with pytest.raises(fw.DTypeError, match="integers for targets"):
        fw.linear_cross_entropy(x, weight, targets * 1.0)
    with pytest.raises(fw.ArgumentError, match="'mean', 'sum' or 'none'"):
        fw.linear_cross_entropy(x, weight, targets, reduction="max")
