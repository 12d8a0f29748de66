"""Forward and backward passes of 40 tiny architectures against eager. With `--thorough` all run, and give a table."""

import copy
import re

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils import _pytree as pytree

from tests.torch.architectures import ARCHITECTURES
from tests.torch.support import compiled, left, trained

pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore")]

#: These run in every test run, with library calls off.
ALWAYS = ("dinov2", "vit", "dit")
#: The ops that an architecture leaves to PyTorch with library calls off. Any other leaves none.
LEFT = {"deberta_v2": {"nonzero"}}
#: These come on top on a GPU. SAM indexes with tensors on the CPU.
LEFT_ON_A_GPU = {"sam": {"index", "index_put"}}


@torch.no_grad()
def as_if_trained(model):
    """Every parameter moves, and batch norms use the batch's statistics. Dropout is off."""
    for x in trained(model).parameters():
        x += torch.randn_like(x) * (0.5 / x[0].numel() ** 0.5 if x.ndim > 1 else 0.1)
    for module in model.modules():
        module.training = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return model


def outcome(runner, model, inputs, device, dtype):
    """The outputs, the buffers, and the gradients of all parameters and inputs for random cotangents, by name."""

    def placed(x):
        return x.to(device, dtype, copy=True).requires_grad_() if x.is_floating_point() else x.to(device)

    inputs = pytree.tree_map_only(torch.Tensor, placed, inputs)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = [x for x in pytree.tree_leaves(runner(**inputs)) if torch.is_tensor(x)]
        live, generator = [x for x in results if x.requires_grad], torch.Generator().manual_seed(1)
        torch.autograd.backward(live, [torch.randn(x.shape, generator=generator).to(x) for x in live])
    leaves = dict(model.named_parameters()) | {name: x for name, x in inputs.items() if torch.is_tensor(x)}
    gradients = {f"gradient of {name}": x.grad for name, x in leaves.items() if x.grad is not None}
    return {f"output {at}": x.detach() for at, x in enumerate(results)} | dict(model.named_buffers()) | gradients


def worst_errors(got, want, truth):
    """Requires each tensor to be about as near to the truth as eager's. Gives our worst relative error, and eager's."""
    assert got.keys() == want.keys()
    largest = max(x.norm().item() for name, x in truth.items() if name.startswith("gradient"))
    worst = [0.0, 0.0]
    for name, exact in truth.items():
        assert (got[name].dtype, got[name].shape) == (want[name].dtype, want[name].shape), name
        errors = [(side[name].double() - exact.double()).norm().item() for side in (got, want)]
        size = exact.double().norm().item()
        if errors[1] > size / 10:  # it cancels to zero, as for a bias before a batch norm, so only rounding is left
            assert errors[0] <= 4 * errors[1] + 1e-6 * largest, name
        else:
            assert errors[0] <= 4 * errors[1] + 1e-5 * size, name
            worst = [max(old, error / (size or 1)) for old, error in zip(worst, errors, strict=True)]
    return worst


def cases():
    for name in ARCHITECTURES:
        yield pytest.param(name, False, id=f"{name}-ours", marks=[] if name in ALWAYS else [pytest.mark.sampled(0)])
        yield pytest.param(name, True, id=f"{name}-default", marks=[pytest.mark.sampled(0)])


@pytest.mark.parametrize(("name", "library_calls"), list(cases()))
def test_agrees_with_eager(name, library_calls, hardware, thorough, record_property):
    if not thorough and (library_calls or name not in ALWAYS):
        pytest.skip("runs with --thorough")
    library, build = ARCHITECTURES[name]
    model, inputs = build(pytest.importorskip(library))
    model = as_if_trained(model).to(hardware)
    eager, wide = copy.deepcopy(model), copy.deepcopy(model).double()
    ours, explanation = compiled(model, {"library_calls": library_calls})
    counters.clear()
    got = outcome(ours, model, inputs, hardware, torch.float32)
    row = {"name": name, "device": hardware, "library_calls": library_calls, "kernels": len(explanation.kernels)}
    breaks = counters["graph_break"]
    theirs = left(explanation).union(re.findall(r"Operator `aten\.(\w+)", " ".join(breaks)))  # Dynamo runs these itself
    row |= {"breaks": sum(breaks.values()), "left": sorted(theirs)}
    record_property("architecture", row)
    want = outcome(eager, eager, inputs, hardware, torch.float32)
    row["errors"] = worst_errors(got, want, outcome(wide, wide, inputs, hardware, torch.float64))
    assert explanation.kernels
    expected = LEFT.get(name, set()) | (LEFT_ON_A_GPU.get(name, set()) if hardware == "cuda" else set())
    if name == "wav2vec2":  # older releases of transformers draw a number for LayerDrop even when it is off
        theirs.discard("rand")
    assert library_calls or theirs <= expected, set(explanation.fallbacks)
