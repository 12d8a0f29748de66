"""Runs cuDNN graphs on any of the test devices. Arrays are PyTorch's, and start and end on the CPU."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from fusewright import cudnn
from fusewright.cudnn import handles
from fusewright.runtime.adapters.emulated import Emulated
from fusewright.runtime.memory import EMULATOR

SURFACE = json.loads((Path(__file__).parents[1] / "data").joinpath("cudnn-surface-1.24.json").read_text())
T, A = cudnn.data_type, [cudnn.heur_mode.A]
TRAINING, INFERENCE = cudnn.norm_forward_phase.TRAINING, cudnn.norm_forward_phase.INFERENCE
NotSupported = cudnn.cudnnGraphNotSupportedError
E4M3 = torch.float8_e4m3fn


class Host(NamedTuple):
    """A number that is passed by value."""

    value: float
    dtype: torch.dtype = torch.float32

    @property
    def array(self):
        return torch.full((1, 1, 1, 1), self.value, dtype=self.dtype)


class Raw(NamedTuple):
    """Plain memory, with the arguments of `graph.tensor` that describe it."""

    array: torch.Tensor
    options: dict


def new_handle(device):
    handle = cudnn.create_handle(device="cpu" if device == "emulator" else device)
    if device == "emulator":
        handles.placement_of(handle).device = EMULATOR
    return handle


def new_graph(device="cpu", io=T.FLOAT, intermediate=T.FLOAT, compute=T.FLOAT, **options):
    return cudnn.pygraph("test", io, intermediate, compute, new_handle(device), **options)


def moved(x, device):
    """With its whole storage, so that gaps and offsets stay."""
    if device != "cuda":
        return Emulated(x) if device == "emulator" else x
    return _copied(x, "cuda")


def _copied(x, device):
    whole = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()).to(device)
    empty = torch.empty(0, dtype=x.dtype, device=device)
    return empty.set_(whole.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def back(x):
    return x.array if isinstance(x, Emulated) else _copied(x, "cpu") if x.is_cuda else x


def poison(count, dtype):
    return torch.full((count * dtype.itemsize,), 1 if dtype is torch.bool else 255, dtype=torch.uint8).view(dtype)


def poisoned(item):
    dim, stride = item.get_dim(), item.get_stride()
    dtype = cudnn.datatypes._cudnn_to_torch_data_type(item.get_data_type())
    return poison(1 + sum(max(n - 1, 0) * step for n, step in zip(dim, stride, strict=True)), dtype).as_strided(
        dim, stride
    )


def workspace(graph, device, **overrides):
    return moved(poison(graph.get_workspace_size(**overrides), torch.uint8), device)


def kernels(graph):
    return graph._ready(graph._default(), None, None, None, None)[0].plan.kernels


def declare(graph, x):
    if isinstance(x, Raw):
        return graph.tensor(**x.options)
    if isinstance(x, Host):
        return graph.tensor([1] * 4, [1] * 4, x.dtype, is_pass_by_value=True)
    return graph.tensor(x.shape, x.stride(), x.dtype)


def run(device, describe, *arrays, into=None, launches=None, reopened=False, **options):
    """`describe(graph, *tensors)` gives the outputs. `into` has memory for some of them, by position.

    With `reopened`, what runs is the graph that its saved form gives.
    """
    graph = new_graph(device, **options)
    tensors = [declare(graph, x) for x in arrays]
    found = describe(graph, *tensors)
    outputs = [item.set_output(True) for item in (found if isinstance(found, list | tuple) else [found])]
    graph.build_operation_graph()
    graph.create_execution_plans(A)
    graph.deselect_numeric_notes([cudnn.numerical_note.DOWN_CONVERT_INPUTS])
    graph.build_plans()
    assert launches is None or len(kernels(graph)) <= launches, kernels(graph)
    pack = {
        item: x.array if isinstance(x, Host) else moved(x.array if isinstance(x, Raw) else x, device)
        for item, x in zip(tensors, arrays, strict=True)
    }
    pack |= {item: moved(into[at] if at in (into or ()) else poisoned(item), device) for at, item in enumerate(outputs)}
    if reopened:
        saved, graph = graph.serialize(), new_graph(device)
        graph.deserialize(saved)
    graph.execute(pack, workspace(graph, device))
    results = [back(pack[item]) for item in outputs]
    return results if isinstance(found, list | tuple) else results[0]


def close(got, want, tolerance=None, note=""):
    """Against a float64 result, to within the dtype's precision at the scale of the largest value."""
    if isinstance(got, list | tuple):
        for at, pair in enumerate(zip(got, want, strict=True)):
            close(*pair, tolerance, f"{note} output {at}")
        return
    if got.dtype.is_floating_point:
        tolerance = tolerance or max(2e-5, 2 * torch.finfo(got.dtype).eps)
    finite = want.double()[want.double().isfinite()]
    scale = finite.abs().max().item() if finite.numel() else 0
    torch.testing.assert_close(
        got.double(),
        want.double(),
        rtol=0,
        atol=(tolerance or 0) * scale,
        equal_nan=True,
        msg=lambda text: f"{note}: {text}",
    )


def randn(*shape, dtype=torch.float32, last=False):
    """With `last`, the channels are innermost."""
    if last:
        return torch.randn(shape[0], *shape[2:], shape[1]).to(dtype).movedim(-1, 1)
    return torch.randn(*shape).to(dtype)


def ints(*values, rank=4, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype).view(-1, *[1] * (rank - 1))


def gradients(function, cotangent, *arrays):
    return torch.func.vjp(function, *(x.double() for x in arrays))[1](cotangent.double())


def swizzled(scales):
    """The bytes of F8_128x4 for [..., rows, scales], straight from the formula."""
    *batch, rows, count = scales.shape
    down, across = -(-rows // 128), -(-count // 4)
    r, c = torch.arange(rows)[:, None], torch.arange(count)
    place = (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    memory = torch.zeros(*batch, down * across * 512, dtype=torch.uint8)
    memory[..., place] = scales.view(torch.uint8)
    return memory


def small_graph(device, rows=4, **options):
    graph = new_graph(device, **options)
    a, b = (graph.tensor([rows, 8], [8, 1], name=name) for name in "ab")
    return graph, a, b, graph.add(a, b, name="total").set_output(True)


def norm_graph(device, rows, columns=96, **options):
    graph = new_graph(device, **options)
    x, w = (
        graph.tensor([rows, columns], [columns, 1], name="x", uid=1),
        graph.tensor([1, columns], [columns, 1], name="w", uid=2),
    )
    eps = graph.tensor([1, 1], [1, 1], is_pass_by_value=True, name="eps", uid=3)
    graph.layernorm(INFERENCE, graph.neg(x), w, w, eps)[0].set_output(True).set_name("y").set_uid(4)
    return graph
