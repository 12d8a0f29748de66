"""Runs a function in eager and compiled, on copies of its arguments, and compares all that a caller can see."""

import copy
import functools

import torch
from torch.fx.operator_schemas import normalize_function
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.torch import Explanation

#: Relative to an element, and to the greatest of them if that is below 1.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def poisoned_tensor(device, shape, strides, dtype):
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    tensor.untyped_storage().fill_(255)
    return tensor


POISONED = {device: functools.partial(poisoned_tensor, device) for device in ("cpu", "cuda")}


@torch.no_grad()
def trained(module):
    """The module, with random numbers added to each parameter and buffer that starts as one number throughout.

    A fresh norm has weight 1, bias 0, mean 0 and variance 1, which hide any fault in how they are applied.
    """
    for x in (*module.parameters(), *module.buffers()):
        if x.is_floating_point() and x.ndim and x.numel() and (x == x.flatten()[0]).all():
            x += torch.rand_like(x) * 0.6 - 0.3
    return module


class StableTies(TorchDispatchMode):
    """PyTorch leaves open which of two equal elements these ops take first. In this mode, eager takes the earlier."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if name not in ("sort", "topk", "kthvalue", "median") or torch.is_tensor(results) or not args[0].ndim:
            return results
        given = normalize_function(op, args, kwargs, normalize_to_only_use_kwargs=True).kwargs
        x, dim = args[0], given["dim"]
        ordered = x.sort(stable=True, dim=dim, descending=given.get("descending") or given.get("largest", False))
        start = given["k"] - 1 if name == "kthvalue" else (x.shape[dim] - 1) // 2 if name == "median" else 0
        count = results[0].shape[dim] if name in ("sort", "topk") else 1
        values, indices = (part.narrow(dim, start, count).reshape(results[0].shape) for part in ordered)
        is_tie = (values == results[0]) | (values.isnan() & results[0].isnan() & (name != "median"))
        is_tie |= not given.get("sorted", True)
        return tuple(old.copy_(new.where(is_tie, old)) for old, new in zip(results, (values, indices), strict=True))


def compiled(function, options=None, **settings):
    """The compiled function, and the record of what its graphs run."""
    explanation = Explanation()
    return torch.compile(function, backend=explanation._backend(options), **settings), explanation


def left(explanation):
    return {fallback.op.removeprefix("aten.") for fallback in explanation.fallbacks}


def observe(function, args, copies=True):
    """The arguments, results and gradients by name, or the error, without Dynamo's wrapping."""
    args = copy.deepcopy(args) if copies else args
    try:
        results = [x for x in pytree.tree_leaves(function(*args)) if torch.is_tensor(x)]
        seen = {f"argument {i}": x for i, x in enumerate(pytree.tree_leaves(args)) if torch.is_tensor(x)}
        leaves = {name: x for name, x in seen.items() if x.requires_grad and x.is_leaf}
        if live := [x for x in results if x.requires_grad]:
            torch.autograd.backward(live, [torch.linspace(1, 2, x.numel()).view(x.shape).to(x) for x in live])
    except Exception as error:
        while isinstance(error, torch._dynamo.exc.TorchDynamoException) and error.__context__:
            error = getattr(error, "inner_exception", error.__context__)
        return error
    seen |= {f"result {i}": x for i, x in enumerate(results)}
    return seen | {f"gradient of {name}": x.grad for name, x in leaves.items() if x.grad is not None}


def metadata(x, seen):
    strides = [stride for stride, n in zip(x.stride(), x.shape, strict=True) if n > 1 and x.numel()]
    memory = x.untyped_storage().data_ptr()
    aliases = [name for name, other in seen.items() if memory and other.untyped_storage().data_ptr() == memory]
    return x.dtype, x.shape, x.device, x.requires_grad, strides, aliases


def assert_alike(got, want, tolerance=None):
    """By default the tolerance is that of each tensor's dtype."""
    if isinstance(want, Exception) or isinstance(got, Exception):
        if type(got) is not type(want):
            errors = [x for x in (got, want) if isinstance(x, Exception)]
            raise AssertionError(f"the compiled call gave {type(got)}, and eager {type(want)}") from errors[0]
        return
    assert got.keys() == want.keys()
    for name in want:
        assert metadata(got[name], got) == metadata(want[name], want), (
            name,
            metadata(got[name], got),
            metadata(want[name], want),
        )
        mine, theirs = got[name].detach(), want[name].detach()
        relative = TOLERANCE.get(theirs.dtype.to_real(), 0)
        relative = relative if tolerance is None or not relative else tolerance
        if theirs.is_floating_point() and theirs.numel():
            mine, theirs = mine.double(), theirs.double()
            zeros = (mine == 0) & (theirs == 0)
            assert torch.equal(mine.signbit()[zeros], theirs.signbit()[zeros]), f"{name}: the sign of a zero"
        scale = min(1.0, theirs.abs().nan_to_num(0, 0, 0).max().item()) if relative and theirs.numel() else 0
        options = {"rtol": relative, "atol": relative * scale, "equal_nan": True}
        torch.testing.assert_close(mine, theirs, **options, msg=lambda text, name=name: f"{name}: {text}")


def agrees(function, *args, theirs=(), tolerance=None, **settings):
    """Requires eager's outcome, with only the ops `theirs` left to PyTorch; None allows any."""
    torch.compiler.reset()
    ours, explanation = compiled(function, fullgraph=True, **settings)
    assert_alike(observe(ours, args), observe(function, args), tolerance)
    assert theirs is None or left(explanation) == set(theirs), explanation
    return explanation


def python_scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)
