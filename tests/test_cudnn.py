import inspect
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import HAS_GPU

from fusewright import cudnn

SURFACE = json.loads(Path(__file__).with_name("data").joinpath("cudnn-surface-1.24.json").read_text())
FLOAT = cudnn.data_type.FLOAT

FORWARD = {
    "relu": F.relu,
    "elu": F.elu,
    "gelu": F.gelu,
    "gelu_approx_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "swish": F.silu,
    "tanh": torch.tanh,
}
PLAIN = ["abs", "neg", "ceil", "floor", "reciprocal", "sqrt", "rsqrt", "exp", "log", "erf", "sin", "cos", "tan"]


@pytest.fixture
def device(hardware):
    return hardware


def backward(forward):
    return lambda loss, x: torch.func.vjp(forward, x.expand_as(loss))[1](loss)[0]


def leaky(x):
    return F.leaky_relu(x, 0.2)


def clipped(x):
    return x.clamp(-0.5, 1)


def swish2(x):
    return x * torch.sigmoid(2 * x)


#: (node, how many tensors it takes, its other arguments, the same in PyTorch)
POINTWISE = [
    *((name, 1, {}, oracle) for name, oracle in FORWARD.items()),
    *((f"{name}_backward", 2, {}, backward(oracle)) for name, oracle in FORWARD.items()),
    *((name, 1, {}, getattr(torch, name)) for name in PLAIN),
    *((name, 2, {}, getattr(torch, name)) for name in ("add", "sub", "mul", "div", "pow", "logical_and", "logical_or")),
    *(
        (f"cmp_{name}", 2, {}, getattr(torch, name.replace("neq", "ne")))
        for name in ("eq", "neq", "gt", "ge", "lt", "le")
    ),
    *((name, 2, {}, oracle) for name, oracle in (("bias", torch.add), ("scale", torch.mul), ("mod", torch.fmod))),
    ("max", 2, {}, torch.maximum),
    ("min", 2, {}, torch.minimum),
    ("add_square", 2, {}, lambda a, b: a + b * b),
    ("identity", 1, {}, torch.clone),
    ("logical_not", 1, {}, torch.logical_not),
    ("binary_select", 3, {}, lambda a, b, mask: torch.where(mask != 0, a, b)),
    ("gen_index", 1, {"axis": 1}, lambda x: torch.arange(x.shape[1])[:, None].expand(x.shape)),
    ("leaky_relu", 1, {"negative_slope": 0.2}, leaky),
    ("leaky_relu_backward", 2, {"negative_slope": 0.2}, backward(leaky)),
    ("relu", 1, {"lower_clip": -0.5, "upper_clip": 1.0}, clipped),
    ("relu_backward", 2, {"lower_clip": -0.5, "upper_clip": 1.0}, backward(clipped)),
    ("swish", 1, {"swish_beta": 2.0}, swish2),
    ("swish_backward", 2, {"swish_beta": 2.0}, backward(swish2)),
]


@pytest.fixture
def handle(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    torch.manual_seed(0)
    made = cudnn.create_handle(device=device)
    yield made
    cudnn.destroy_handle(made)


def new_graph(handle):
    return cudnn.pygraph(io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT, handle=handle)


def poisoned(tensor, device, dtype=torch.float32):
    return torch.empty_strided(tensor.get_dim(), tensor.get_stride(), device=device, dtype=dtype).fill_(torch.nan)


def kernels(graph):
    (execution,) = graph._executions.values()
    return execution.plan.kernels


def test_names_and_signatures_are_the_frontend_s():
    assert SURFACE["version"] == cudnn.__version__
    for name in cudnn.__all__:
        assert name in SURFACE["module"]
        if name in SURFACE["enums"]:
            ours = {member.name: int(member) for member in getattr(cudnn, name)}
            assert ours == dict(zip(SURFACE["enums"][name], SURFACE["enum_values"][name], strict=True))
    for owner, surface in ((cudnn.pygraph, SURFACE["pygraph"]), (cudnn.tensor, SURFACE["tensor"])):
        for name, method in inspect.getmembers(owner, callable):
            if not name.startswith("_"):
                ours = list(inspect.signature(method).parameters.values())[1:]
                names = [f"arg{i}" if p.kind is p.POSITIONAL_ONLY else p.name for i, p in enumerate(ours)]
                assert names in [[p["name"] for p in overload["params"]] for overload in surface[name]], name
    assert {name for name, *_ in POINTWISE} == set(SURFACE["cpp_attribute_classes"]["Pointwise_attributes"])


def test_a_handle_takes_the_best_device_and_keeps_its_stream():
    handle = cudnn.create_handle()
    graph, *_ = small_graph(handle)
    assert graph.get_execution_plan_count() == 0
    graph.build([cudnn.heur_mode.A])
    assert graph.get_execution_plan_count() == 1
    assert ("__global__" in kernels(graph)[0].source) == HAS_GPU
    cudnn.set_stream(handle=handle, stream=7)
    assert cudnn.get_stream(handle) == 7
    cudnn.destroy_handle(handle)
    with pytest.raises(ValueError, match="not a live handle"):
        cudnn.get_stream(handle)


def test_every_pointwise_node(handle, device):
    arrays = [torch.randn(2, 9, 24), torch.randn(2, 9, 1), torch.randint(2, (1, 9, 24)).float()]
    arrays[0][:, :, 0], arrays[0][0, 0, 1] = arrays[1][..., 0], 0
    graph = new_graph(handle)
    pack = {graph.tensor(x.shape, x.stride()): x.to(device) for x in arrays}
    results = [
        getattr(graph, name)(*list(pack)[:count], **options).set_output(True) for name, count, options, _ in POINTWISE
    ]
    graph.build([cudnn.heur_mode.A])
    pack |= {result: poisoned(result, device) for result in results}
    graph.execute(pack, torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device))
    for result, (name, count, _, oracle) in zip(results, POINTWISE, strict=True):
        want = oracle(*(x.double() for x in arrays[:count])).float()
        torch.testing.assert_close(
            pack[result].cpu(), want, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_multiply_fuses_into_layernorm(handle, device, dtype):
    rows, columns = 2048, 1600
    x, w, b = (torch.randn(n, columns, 1, 1, device=device, dtype=dtype) * 3 - 0.5 for n in (rows, 1, 1))
    x = x.to(memory_format=torch.channels_last)
    mask = (torch.rand_like(x) < 0.8) * torch.rand_like(x)
    graph = new_graph(handle)
    X, M, W, B = (graph.tensor(dim=t.size(), stride=t.stride(), data_type=t.dtype) for t in (x, mask, w, b))
    E = graph.tensor_like(torch.zeros(1, 1, 1, 1))
    outputs = graph.layernorm(cudnn.norm_forward_phase.TRAINING, graph.mul(X, M), W, B, E)
    types = dtype, torch.float32, torch.float32
    for output, kind in zip(outputs, types, strict=True):
        output.set_output(True).set_data_type(kind)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    graph.build_plans(cudnn.build_plan_policy.ALL)
    assert len(kernels(graph)) == 1 and graph.get_workspace_size() == 0
    assert outputs[0].get_stride() == list(x.stride()) and outputs[1].get_dim() == [rows, 1, 1, 1]
    for eps in (1e-3, 0.5):
        got = [poisoned(output, device, kind) for output, kind in zip(outputs, types, strict=True)]
        pack = {X: x, M: mask, W: w, B: b, E: torch.full((1, 1, 1, 1), eps), **dict(zip(outputs, got, strict=True))}
        graph.execute(pack, torch.empty(0, device=device, dtype=torch.uint8), handle=handle)
        product = x.double() * mask.double()
        wanted = torch.native_layer_norm(product, (columns, 1, 1), w[0].double(), b[0].double(), eps)
        for result, want in zip(got, wanted, strict=True):
            torch.testing.assert_close(result, want.to(result.dtype))


@pytest.mark.gpu
def test_the_three_results_come_from_one_launch():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    graph = new_graph(handle := cudnn.create_handle())
    x, w = torch.randn(2048, 1600, 1, 1, device="cuda"), torch.randn(1, 1600, 1, 1, device="cuda")
    pack = {graph.tensor_like(t): t for t in (x, torch.rand_like(x), w, w + 1, torch.full((1, 1, 1, 1), 1e-3))}
    X, M, *rest = pack
    outputs = [t.set_output(True) for t in graph.layernorm(cudnn.norm_forward_phase.TRAINING, graph.mul(X, M), *rest)]
    graph.build([cudnn.heur_mode.A])
    pack |= {output: poisoned(output, "cuda") for output in outputs}
    torch.cuda.synchronize()
    cudnn.set_stream(handle, (stream := torch.cuda.Stream()).cuda_stream)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.execute(pack, 0)
        stream.synchronize()
    assert [event.name for event in profile.events() if event.device_type.name == "CUDA"] == ["fused_mul_layernorm"]
    assert not any(pack[output].isnan().any() for output in outputs)


def test_uids_addresses_padded_strides_and_a_workspace(handle, device):
    wide = torch.randn(4, 170_008, device=device)  # too long to stay on chip
    x, w, eps = wide[:, 1:170_001], torch.randn(1, 170_000, device=device), torch.full((1, 1), 1e-5)
    graph = new_graph(handle)
    X, W, E = graph.tensor(x.shape, x.stride(), uid=2), graph.tensor_like(w), graph.tensor_like(eps)
    Y, mean, inverse = graph.layernorm(cudnn.norm_forward_phase.INFERENCE, X, W, W, E)
    Y.set_output(True)
    assert mean is None and inverse is None and W.get_uid() == 0
    graph.build([cudnn.heur_mode.A])
    assert [t.get_uid() for t in (X, W, E, Y)] == [2, 1, 3, 4]
    y, workspace = poisoned(Y, device), torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device)
    pack = {2: x.data_ptr(), 1: w, 3: eps.data_ptr(), 4: y, None: None}
    graph.execute(pack, workspace.data_ptr())
    torch.testing.assert_close(y, F.layer_norm(x.double(), (170_000,), w[0].double(), w[0].double()).float())
    if device == "cuda":
        with pytest.raises(ValueError, match="workspace has 1 bytes"):
            graph.execute(pack, workspace[:1])


def small_graph(handle):
    graph = new_graph(handle)
    a, b = (graph.tensor([4, 8], [8, 1], name=name) for name in "ab")
    total = graph.add(a, b, name="total").set_output(True)
    return graph, a, b, total


def test_an_output_may_be_an_input_s_array(handle, device):
    graph, A, B, total = small_graph(handle)
    graph.build([cudnn.heur_mode.A])
    a, b = torch.randn(2, 4, 8, device=device)
    want = a + b
    graph.execute({A: a, B: b, total: a}, None)
    assert torch.equal(a, want)
    graph = new_graph(handle)
    same = graph.identity(A := graph.tensor_like(a)).set_output(True)
    graph.build([cudnn.heur_mode.A])
    graph.execute({A: a, same: a}, None)
    assert torch.equal(a, want)


def test_a_bad_pack_is_named_before_anything_is_written(handle, device):
    graph, A, B, total = small_graph(handle)
    with pytest.raises(RuntimeError, match="not built"):
        graph.execute({}, 0)
    graph.build([cudnn.heur_mode.A])
    memory = torch.zeros(16, 8, device=device)
    good = torch.ones(4, 8, device=device)
    for bad, words in [
        (None, "no array for tensor 'b'"),
        (good.half(), "'b'.* holds float16"),
        (good[:2], "'b'.* has 64 bytes"),
        (good.T.contiguous().T, "'b'.* strides"),
        (memory[8::2], "'b'.* strides"),
        (memory[1:5], "overlap"),
        ("text", "needs an array"),
    ]:
        with pytest.raises(ValueError, match=words):
            graph.execute({A: good, B: bad, total: memory[:4]}, 0)
    assert not memory.any()


def test_bad_graphs_are_refused_at_validation(handle):
    for change, error, words in [
        (lambda a, b, total: b.set_dim([4, 7]), ValueError, "node 'total'.*cannot broadcast"),
        (
            lambda a, b, total: b.set_data_type(cudnn.data_type.INT8x32),
            cudnn.cudnnGraphNotSupportedError,
            "'b'.*INT8x32",
        ),
        (lambda a, b, total: total.set_stride([0, 1]), ValueError, "overlap"),
        (lambda a, b, total: total.set_output(False), ValueError, "no output"),
        (lambda a, b, total: (a.set_uid(1), b.set_uid(1)), RuntimeError, "same uid"),
    ]:
        graph, *tensors = small_graph(handle)
        change(*tensors)
        with pytest.raises(error, match=words):
            graph.validate()
    with pytest.raises(ValueError, match="tensor of this graph"):
        new_graph(handle).relu(tensors[0])
    with pytest.raises(ValueError, match="unknown device"):
        cudnn.create_handle(device="tpu")
