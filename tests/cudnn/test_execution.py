"""Executing a cuDNN graph: variant packs, workspaces, streams and CUDA graphs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fusewright import cudnn
from fusewright.runtime.adapters.emulated import Emulated
from tests.cudnn.support import (
    INFERENCE,
    A,
    NotSupported,
    T,
    back,
    close,
    moved,
    new_graph,
    new_handle,
    norm_graph,
    poisoned,
    randn,
    small_graph,
    workspace,
)
from tests.support import to_device, to_host

needs_torch_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on a GPU")


def test_addresses_misalignment_and_a_workspace(hardware):
    graph = new_graph(hardware)
    wide = moved(randn(4, 170_008), hardware)  # too long to stay on chip
    x, w, eps = wide[:, 1:170_001], moved(randn(1, 170_000), hardware), torch.full((1, 1), 1e-5)
    X, W, E = graph.tensor(x.shape, x.stride()), graph.tensor_like(w), graph.tensor_like(eps)
    Y = graph.layernorm(INFERENCE, X, W, W, E)[0].set_output(True)
    graph.build(A)
    y, memory = moved(poisoned(Y), hardware), workspace(graph, hardware)
    pack = {X.get_uid(): x.data_ptr(), W: w.requires_grad_(), E: eps.data_ptr(), Y: y}
    graph.execute(pack, memory.data_ptr())
    close(y, F.layer_norm(x.double(), (170_000,), w[0].double(), w[0].double()).detach())
    for address in (0, -8, 4096, 2**62, 2**70, x.data_ptr() + 1):
        with pytest.raises(ValueError, match="the address for tensor '' \\(uid 1\\)"):
            graph.execute(pack | {X.get_uid(): address}, memory)
    for bad in (memory[:1], None, 4096, memory.cpu()) if hardware == "cuda" else ():
        with pytest.raises(ValueError, match="the workspace"):
            graph.execute(pack, bad)


def test_an_output_may_be_an_input_s_array(device):
    graph = new_graph(device)
    a = graph.tensor([64, 64], [64, 1])
    y = graph.add(graph.transpose(a, [1, 0]), a).set_output(True)
    graph.build(A)
    want = (x := randn(64, 64)) + x.T
    assert graph.get_workspace_size() == 0  # so this pack needs more than was promised
    graph.execute({a: (x := moved(x, device)), y: x}, None)
    assert torch.equal(back(x), want)


def test_a_bad_pack_is_named_before_anything_is_written(hardware):
    graph, a, b, total = small_graph(hardware)
    other = graph.neg(a, name="total").set_output(True)
    graph.build(A)
    memory, good = torch.zeros(16, 8, device=hardware), torch.ones(4, 8, device=hardware)
    pack = {a: good, b: good + 1, total: memory[:4], other: memory[4:8]}
    graph.execute(pack, 0)  # a pack with these keys now takes a shorter way
    memory.zero_()
    for change, words in [
        ({b: None}, "no array for tensor 'b'"),
        ({b: good.half()}, "'b'.* holds float16"),
        ({b: good.to(torch.complex64)}, "'b'.* holds complex64"),
        ({b: good[:2]}, "'b'.* has 64 bytes"),
        ({b: good.T.contiguous().T}, "'b'.* strides"),
        ({b: memory[8::2]}, "'b'.* strides"),
        ({b: good._neg_view()}, "'b'.* negated"),
        ({b: good.to("meta")}, "'b'.* cannot be used"),
        ({b: good.cpu() if hardware == "cuda" else Emulated(good)}, "'b'.* is on"),
        ({b: memory[1:5]}, "'b'.* overlap"),
        ({b: "text"}, "'b'.* needs an array"),
        ({other: memory[:4]}, "same array"),
        ({"total::OUT_0": good}, "several tensors"),
        ({2.5: good}, "keys are"),
    ]:
        with pytest.raises(ValueError, match=words):
            graph.execute(pack | change, 0)
    for bad in ({a: good}, [good], None):
        with pytest.raises(ValueError, match="pack"):
            graph.execute(bad, 0)
    assert not memory.any()


def test_later_packs_may_move_change_their_numbers_and_lose_their_alignment(hardware):
    graph = new_graph(hardware)
    x, number = graph.tensor([4, 64], [64, 1]), graph.tensor([1, 1], [1, 1], is_pass_by_value=True)
    y = graph.mul(x, number).set_output(True)
    graph.build(A)
    for step, offset in enumerate((0, 0, 1, 4, 0), 2):
        a, b = (memory[offset:][:256].view(4, 64) for memory in moved(randn(2, 260), hardware))
        graph.execute({y: b, number: torch.full((1, 1), float(step)), x: a}, None)
        assert torch.equal(b, a * step)


def test_another_graph_s_output_is_an_input_here(hardware):
    first, _, _, total = small_graph(hardware)
    first.build(A)
    graph = new_graph(hardware)
    y = graph.neg(total).set_output(True)
    graph.build(A)
    x, got = moved(randn(4, 8), hardware), moved(poisoned(y), hardware)
    graph.execute({total: x, y: got}, 0)
    assert torch.equal(got, -x) and total.get_uid() == 3 != y.get_uid()


def test_tensor_like_knows_the_coded_dtypes():
    graph, codes = new_graph(), torch.zeros(3, 8, dtype=torch.uint8)
    scales, pairs = (graph.tensor_like(codes.view(dtype)) for dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2))
    assert (scales.get_data_type(), pairs.get_data_type()) == (T.FP8_E8M0, T.FP4_E2M1)
    assert (pairs.get_dim(), pairs.get_stride()) == ([3, 16], [16, 1])
    assert cudnn.datatypes.is_torch_available() and cudnn.datatypes._torch_to_cudnn_data_type(torch.half) is T.HALF


@pytest.mark.gpu
@needs_torch_gpu
def test_a_graph_is_one_launch_on_its_handle_s_stream():
    (graph := norm_graph("cuda", 2048, 1600)).build(A)
    x, w, y = (
        torch.randn(2048, 1600, device="cuda"),
        torch.randn(1, 1600, device="cuda"),
        torch.full((2048, 1600), torch.nan, device="cuda"),
    )
    torch.cuda.synchronize()
    cudnn.set_stream(handle := cudnn.create_handle(), (stream := torch.cuda.Stream()).cuda_stream)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.execute({1: x, 2: w, 3: np.float32([0.1]), 4: y}, 0, handle)
        stream.synchronize()
    assert [event.name for event in profile.events() if event.device_type.name == "CUDA"] == ["fused_neg_layernorm"]
    assert not y.isnan().any()


def test_cuda_graphs(hardware):
    (graph := norm_graph(hardware, 4, 170_000)).build(A)
    handle, memory = new_handle(hardware), workspace(graph, hardware)
    if hardware == "cpu":
        with pytest.raises(NotSupported, match="GPU"):
            graph.populate_cuda_graph(handle, {}, 0, 0)
        return
    from cuda.bindings import driver

    recorded, runnable, eps = driver.cuGraphCreate(0)[1], None, np.float32([0.1])
    for record, wrong in (
        (graph.populate_cuda_graph, graph.update_cuda_graph),
        (graph.update_cuda_graph, graph.populate_cuda_graph),
    ):
        x, w, y = (moved(item, "cuda") for item in (randn(4, 170_000), randn(1, 170_000), torch.zeros(4, 170_000)))
        arguments = (
            handle,
            {1: x.data_ptr(), 2: w.data_ptr(), 3: eps.ctypes.data, 4: y.data_ptr()},
            memory.data_ptr(),
            int(recorded),
        )
        with pytest.raises(RuntimeError, match="takes an empty"):
            wrong(*arguments)
        record(*arguments)
        assert not y.any()
        assert runnable is None or not driver.cuGraphExecUpdate(runnable, recorded)[0]
        runnable = runnable or driver.cuGraphInstantiate(recorded, 0)[1]
        assert not driver.cuGraphLaunch(runnable, 0)[0]
        close(y, F.layer_norm(-x.double(), (170_000,), w[0].double(), w[0].double(), 0.1))


@pytest.mark.gpu
def test_a_gpu_needs_no_framework():
    (graph := norm_graph("cuda", 4)).build(A)
    x, w = np.float32(randn(4, 96)), np.ones((1, 96), np.float32)
    pack = {1: to_device(x, "cuda"), 2: to_device(w, "cuda"), 3: np.float32([0.1]), 4: to_device(x * np.nan, "cuda")}
    graph.execute(pack, None)
    close(torch.from_numpy(to_host(pack[4])), F.layer_norm(-torch.from_numpy(x), (96,), eps=0.1) + 1)
