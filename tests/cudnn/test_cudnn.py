"""The cuDNN front end's surface and lifecycle: plans, packs, overrides, caches, saving, and the short forms."""

import inspect
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fusewright import cudnn
from fusewright.backends.cuda.targets import cuda_target
from fusewright.cudnn import instances
from fusewright.runtime.adapters.emulated import Emulated
from tests.cudnn.support import (
    INFERENCE,
    SURFACE,
    TRAINING,
    A,
    NotSupported,
    T,
    back,
    close,
    gradients,
    ints,
    kernels,
    moved,
    new_graph,
    new_handle,
    poison,
    poisoned,
    randn,
    run,
    workspace,
)
from tests.support import HAS_GPU, HAS_NVRTC, to_device, to_host

HERE = Path(__file__).parents[1]
EXAMPLES = sorted(HERE.parent.glob("examples/cudnn/*.py"))
#: The classes that only C++ has, and our method for each.
ADDED = {
    "BN_finalize": "bn_finalize", "DBN_weight": "dbn_weight", "Matmul_fp8": "matmul_fp8", "Rng": "rng",
    "Resample": "resample", "Softmax": "softmax", "DiagonalBandMask": "diagonal_band_mask",
    "PagedCacheLoad": "paged_cache_load",
}  # fmt: skip
CLASSES = {name.removesuffix("_attributes"): methods for name, methods in SURFACE["cpp_attribute_classes"].items()}
needs_torch_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on a GPU")


def spelled(signature):
    def one(at, p):
        name = {"name": f"arg{at}" if p.kind is p.POSITIONAL_ONLY else p.name}
        return (
            name
            if p.default is p.empty
            else name
            | {"default": repr(p.default) if p.default == "" or isinstance(p.default, str) else str(p.default)}
        )

    return [one(*item) for item in enumerate(p for p in signature.parameters.values() if p.name != "self")]


#: What later frontends add for a backend of our version. Parameters follow those of the declared version.
_TOTALS, _SUMS = ["max_total_seq_len_q", "max_total_seq_len_kv"], ["cu_seq_len_q", "cu_seq_len_kv"]
_PAGES = ["paged_attention_k_table", "paged_attention_v_table", "paged_attention_max_seq_len_kv"]
LATER_PARAMETERS = {
    "tensor": ["ragged_offset_multiplier"],
    "reduction": ["group_offset"],
    "sdpa": [*_TOTALS, *_SUMS, "stats_use_log2"],
    "scaled_dot_product_flash_attention": [*_TOTALS, *_SUMS, "stats_use_log2"],
    "sdpa_fp8": ["unfuse_fma", "implementation", *_TOTALS, *_SUMS, "stats_use_log2"],
    "sdpa_fp8_backward": _TOTALS,
    "sdpa_mxfp8": ["implementation", "use_padding_mask", "seq_len_q", "seq_len_kv", *_TOTALS, *_SUMS, *_PAGES],
    "sdpa_mxfp8_backward": _TOTALS,
}
LATER_MEMBERS = {
    "data_type": {"BYTE_BOOLEAN": 19},
    "knob_type": {"SWAP_AB": 29, "INPUT_TMA_ENABLE": 30, "OUTPUT_TMA_ENABLE": 31},
}


def of_the_declared_version(name, signature):
    parameters, later = spelled(signature), LATER_PARAMETERS.get(name, [])
    count = len(parameters) - len(later)
    assert [p["name"] for p in parameters[count:] if "default" in p] == later
    return parameters[:count]


#: One signature of ours serves all of the frontend's overloads of these.
JOINED = {"build", "deserialize", "get_workspace_size", "get_workspace_size_plan_at_index", "tensor_like"}


def test_the_surface_is_that_of_the_declared_version():
    assert SURFACE["version"] == cudnn.__version__
    assert set(cudnn.__all__) - set(SURFACE["module"]) == {
        *("comparison_mode", "convolution_mode", "padding_mode", "resample_mode", "rng_distribution"),
        *("experimental", "node", "ops"),
        *("causal_conv1d_nwh_forward", "causal_conv1d_nwh_backward"),
        *("b2b_causal_conv1d_forward", "b2b_causal_conv1d_backward"),
    }
    assert all(hasattr(cudnn, name) for name in {*SURFACE["module"], *cudnn.__all__})
    for name, members in SURFACE["enums"].items():
        assert {x.name: int(x) for x in getattr(cudnn, name)} == dict(
            zip(members, SURFACE["enum_values"][name], strict=True)
        ) | LATER_MEMBERS.get(name, {})
    assert [x.name for x in cudnn.convolution_mode] == SURFACE["unexported_enums"]["convolution_mode"]
    assert sorted(inspect.signature(cudnn.knob).parameters) == SURFACE["knob"]
    public = [{name for name in dir(owner) if name[0] != "_"} for owner in (cudnn.pygraph, cudnn.tensor)]
    assert public == [
        {*SURFACE["pygraph"], *ADDED.values(), "get_nodes", "get_engine_and_knobs_at_index"},
        {*SURFACE["tensor"], "get_ragged_offset_multiplier", "set_ragged_offset_multiplier"},
    ]
    assert (len(SURFACE["pygraph"]), len(SURFACE["nodes"]), len(CLASSES)) == (122, 89, 39)
    assert {name for name, methods in CLASSES.items() if not methods} == set(ADDED)


def test_names_order_and_defaults_are_the_frontend_s():
    graph = new_graph()
    surfaces = (graph, SURFACE["pygraph"]), (cudnn.tensor, SURFACE["tensor"]), (cudnn, SURFACE["functions"])
    for owner, surface in (*surfaces, (cudnn.pygraph, {"__init__": SURFACE["pygraph_init"]})):
        for name, overloads in surface.items():
            signature, theirs = inspect.signature(getattr(owner, name)), [x["params"] for x in overloads]
            if owner is graph and name in SURFACE["nodes"]:
                assert [of_the_declared_version(name, x) for x in cudnn.nodes.KINDS[name].signatures] == theirs, name
                assert of_the_declared_version(name, signature) == theirs[0]
            elif owner is graph and name in JOINED:
                longest = max(theirs, key=len)
                assert [p["name"] for p in spelled(signature)] == [p["name"] for p in longest]
                for params in theirs:
                    signature.bind(*params)
                    signature.bind(*(p for p in params if "default" not in p))
            else:
                ours = of_the_declared_version(name, signature)
                assert [p for p in ours if (name, p["name"]) != ("create_handle", "device")] in theirs, name


def test_outputs_are_named_and_counted_as_the_frontend_s():
    for name in SURFACE["nodes"]:
        graph, kind = new_graph(), cudnn.nodes.KINDS[name]
        x = graph.tensor([1] * 4, [1] * 4)
        values = {"norm_forward_phase": TRAINING, "inputs": [x], "mode": cudnn.reduction_mode.ADD, "permutation": [0]}
        values |= {"axis": 0, "negative_slope": 0.1, "block_size": 1, "has_dbias": True, "generate_stats": True}
        needed = [
            p["name"]
            for p in SURFACE["pygraph"][name][0]["params"]
            if "default" not in p or p["name"] == "generate_stats"
        ]
        own = {"compute_data_type": T.DOUBLE} if kind.computes else {}
        found = getattr(graph, name)(**{key: values.get(key, x) for key in needed}, name="n", **own)
        found, suffixes = found if isinstance(found, list) else [found], SURFACE["output_suffixes"]
        assert [item.get_name() for item in found] == [
            "n" + suffix for suffix in suffixes.get(name, suffixes["<pointwise>"])
        ]
        assert len(found) == SURFACE["pygraph"][name][0]["returns"]
        assert all(item.get_is_virtual() and not item.get_dim() and not item.get_uid() for item in found)
        (node,) = graph.get_nodes()
        assert (node.get_kind(), node.get_name(), node.get_compute_data_type()) == (
            name,
            "n",
            T.DOUBLE if own else T.FLOAT,
        )


def test_each_class_has_an_example():
    assert {path.stem for path in EXAMPLES} == {name.lower() for name in CLASSES}


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.sampled(3)
def test_an_example_checks_its_result_and_its_graph_survives_saving(name):
    path = HERE.parent / "examples/cudnn" / f"{name.lower()}.py"
    assert "assert" in path.read_text()
    graph = runpy.run_path(str(path))["graph"]
    assert {node.get_kind() for node in graph.get_nodes()} & set(CLASSES[name] or [ADDED[name]])
    again = new_graph()
    again.deserialize(graph.serialize())
    assert again.serialize() == graph.serialize()


def test_an_example_runs_without_pytorch():
    program = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(EXAMPLES[0])!r})"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_handle_takes_the_best_device_and_keeps_its_stream():
    handle = cudnn.create_handle()
    graph = cudnn.pygraph(io_data_type=T.FLOAT, compute_data_type=T.FLOAT, handle=handle)
    graph.relu(graph.tensor([4], [1])).set_output(True)
    graph.build(A)
    assert ("__global__" in kernels(graph)[0].source) == HAS_GPU
    cudnn.set_stream(handle=handle, stream=7)
    assert cudnn.get_stream(handle) == 7
    cudnn.destroy_handle(handle)
    with pytest.raises(ValueError, match="not a live handle"):
        cudnn.get_stream(handle)
    assert "not a live handle" in cudnn.get_last_error_string()
    with pytest.raises(ValueError, match="unknown device"):
        cudnn.create_handle(device="tpu")
    assert (cudnn.backend_version(), cudnn.backend_version_string()) == (92400, "9.24.0")


def small_graph(device, rows=4, **options):
    graph = new_graph(device, **options)
    a, b = (graph.tensor([rows, 8], [8, 1], name=name) for name in "ab")
    return graph, a, b, graph.add(a, b, name="total").set_output(True)


def test_each_step_needs_the_one_before():
    graph, a, b, total = small_graph("cpu")
    b.set_uid(1)
    with pytest.raises(RuntimeError, match="build_operation_graph"):
        graph.create_execution_plans(A)
    graph.validate()
    assert (total.get_dim(), total.get_stride(), total.get_data_type(), a.get_uid()) == ([4, 8], [8, 1], T.FLOAT, 0)
    graph.build()
    assert [x.get_uid() for x in (a, b, total)] == [2, 1, 3] and graph.query_tensor_attributes_of_uid(3) is total
    assert graph.get_execution_plan_count() == 0
    for step in (graph.check_support, graph.build_plans, lambda: graph.create_execution_plans([])):
        with pytest.raises(NotSupported, match="no plan"):
            step()
    graph.create_execution_plans(A)
    graph.check_support()
    unbuilt = (
        graph.get_workspace_size,
        graph.serialize,
        lambda: graph.execute({}, 0),
        lambda: graph.execute_plan_at_index({}, 0, 1),
    )
    for step in unbuilt:
        with pytest.raises(RuntimeError, match="not built"):
            step()
    graph.build_plans()
    for step in (graph.build_plan_at_index, graph.get_plan_name_at_index, graph.get_workspace_size_plan_at_index):
        with pytest.raises(RuntimeError, match="no plan 99"):
            step(99)
    with pytest.raises(RuntimeError, match="no tensor with uid"):
        graph.query_tensor_attributes_of_uid(9)


def product_graph(device, **options):
    graph = new_graph(device, **options)
    a, b = graph.tensor([1, 200, 64], [12800, 64, 1]), graph.tensor([1, 64, 136], [8704, 136, 1])
    c = graph.matmul(a, b).set_output(True)
    graph.build()
    return graph, a, b, c


def test_plans_are_real_versions_and_each_is_right(device):
    graph, *tensors = product_graph(device)
    a, b, notes = randn(1, 200, 64), randn(1, 64, 136), cudnn.numerical_note
    assert graph.get_engine_count() == (1 if device == "cpu" else 2)
    ((knob,),) = {tuple(graph.get_knobs_for_engine(engine)) for engine in range(graph.get_engine_count())}
    for value in (knob.min_value, knob.max_value - 1):
        graph.create_execution_plan(0, {knob.type: value})
    graph.create_execution_plans([cudnn.heur_mode.FALLBACK])
    graph.build_plans(cudnn.build_plan_policy.ALL)
    errors, sources = [], set()
    for index in range(graph.get_execution_plan_count()):
        c = moved(poisoned(tensors[2]), device)
        memory = moved(poison(graph.get_workspace_size_plan_at_index(index), torch.uint8), device)
        graph.execute_plan_at_index(
            dict(zip(tensors, (moved(a, device), moved(b, device), c), strict=True)), memory, index
        )
        errors.append((back(c) - a.double() @ b.double()).abs().max())
        sources.add(graph._ready(index, None, None, None, None)[0].plan.kernels[0].source)
        assert cudnn.behavior_note.RUNTIME_COMPILATION in graph.get_behavior_notes_for_plan_at_index(index)
    assert max(errors) < 0.05 and errors[-1] < 1e-4
    if device != "cpu":
        assert len(sources) == 3 and (errors[0] > 1e-3 or device == "emulator")  # a GPU rounds to TF32, as cuDNN does
        graph.deselect_numeric_notes([notes.TENSOR_CORE])
        graph.build_plans()
        assert graph.get_plan_name_at_index(graph._default()).startswith("eng1")
    for engine, knobs in ((5, {}), (0, {knob.type: 99}), (0, {cudnn.knob_type.SWIZZLE: 0})):
        with pytest.raises(RuntimeError):
            graph.create_execution_plan(engine, knobs)


@pytest.mark.parametrize(
    ("method", "argument", "remains"),
    [
        ("select_numeric_notes", [cudnn.numerical_note.WINOGRAD], False),
        ("select_numeric_notes", [cudnn.numerical_note.STRICT_NAN_PROP], True),
        ("deselect_numeric_notes", [cudnn.numerical_note.NONDETERMINISTIC], True),
        ("select_behavior_notes", [cudnn.behavior_note.CUBLASLT_DEPENDENCY], False),
        ("deselect_behavior_notes", [cudnn.behavior_note.RUNTIME_COMPILATION], False),
        ("deselect_engines", ["eng0"], False),
        ("deselect_engines", ["eng0_k12=0"], True),
        ("deselect_workspace_greater_than", 0, True),
        ("deselect_workspace_greater_than", -1, False),
    ],
)
def test_filters(method, argument, remains):
    graph, *_ = small_graph("cpu")
    graph.build()
    graph.create_execution_plans(A)
    getattr(graph, method)(argument)
    if remains:
        graph.check_support()
    else:
        with pytest.raises(NotSupported, match="deselected"):
            graph.check_support()


def norm_graph(device, rows, columns=96, **options):
    graph = new_graph(device, **options)
    x, w = (
        graph.tensor([rows, columns], [columns, 1], name="x", uid=1),
        graph.tensor([1, columns], [columns, 1], name="w", uid=2),
    )
    eps = graph.tensor([1, 1], [1, 1], is_pass_by_value=True, name="eps", uid=3)
    graph.layernorm(INFERENCE, graph.neg(x), w, w, eps)[0].set_output(True).set_name("y").set_uid(4)
    return graph


def assert_normalises(graph, device, rows, columns=96, **overrides):
    x, w, y = randn(rows, columns), randn(1, columns), moved(poison(rows * columns, torch.float32), device)
    pack = {1: moved(x, device), "w": moved(w, device), 3: np.float32([0.1]), "y": y, None: None, 77: "unused"}
    graph.execute(pack, workspace(graph, device), **overrides)
    close(back(y).view(x.shape), F.layer_norm(-x.double(), (columns,), w[0].double(), w[0].double(), 0.1))


@pytest.fixture
def planned(monkeypatch):
    """The plans that have been made, starting from none."""
    instances._translations.cache_clear()
    plans, build = [], instances.build_plan
    monkeypatch.setattr(
        instances, "build_plan", lambda *args, **options: plans.append(build(*args, **options)) or plans[-1]
    )
    return plans


def test_a_new_batch_size_plans_nothing_and_overrides_need_no_new_graph(device, planned):
    for rows in (40, 44):
        (graph := norm_graph(device, rows)).build(A)
        assert_normalises(graph, device, rows)
    assert len(planned) == 1
    for rows, columns in ((36, 96), (1, 50)):
        shapes, strides = [[rows, columns], [1, columns]], [[columns, 1]] * 2
        assert_normalises(
            graph, device, rows, columns, override_uids=[1, 2], override_shapes=shapes, override_strides=strides
        )
    for uids, shapes, words in (
        ([9], [[1, 1]], "no tensor with uid 9"),
        ([1], [], "equally long"),
        ([1], [[4, 5]], "broadcast"),
    ):
        with pytest.raises(ValueError, match=words):
            graph.get_workspace_size(None, uids, shapes, [[5, 1]])


def test_with_a_kernel_cache_a_product_s_plan_serves_far_larger_and_smaller_sizes(device, planned):
    cache, w = cudnn.create_kernel_cache(), randn(1, 512, 24, dtype=torch.float16)
    for rows in (64, 1000, 8):
        x = randn(1, rows, 512, dtype=torch.float16)
        close(run(device, lambda g, x, w: g.matmul(x, w), x, w, kernel_cache=cache), x.double() @ w.double())
    assert len(planned) == 1


def test_keys_follow_the_description_and_dynamic_ones_ignore_sizes():
    assert norm_graph("cpu", 8).key() == norm_graph("cpu", 8).key() != norm_graph("cpu", 9).key()
    dynamic = [norm_graph("cpu", rows, kernel_cache=cudnn.create_kernel_cache()) for rows in (8, 9)]
    before = dynamic[0].key()
    dynamic[0].build(A)
    assert (
        before
        == dynamic[0].key()
        == dynamic[1].key()
        != norm_graph("cpu", 8, io=T.HALF, is_dynamic_shape_enabled=True).key()
    )


def test_a_kernel_cache_brings_its_plans_along(hardware, planned):
    cache = cudnn.create_kernel_cache()
    for rows in (40, 44):
        norm_graph(hardware, rows, kernel_cache=cache).build(A)
    text = cache.serialize()
    assert len(json.loads(text)["graphs"]) == 1
    with pytest.raises(RuntimeError, match="in use"):
        cache.deserialize(text)
    instances._translations.cache_clear()
    (cache := cudnn.create_kernel_cache()).deserialize(text)
    assert cache.serialize() == text
    planned.clear()
    (graph := norm_graph(hardware, 36, kernel_cache=cache)).build(A)
    assert_normalises(graph, hardware, 36)
    assert not planned


def test_a_saved_graph_runs_and_its_repr_is_the_structure(hardware):
    (graph := norm_graph(hardware, 12)).build(A)
    data = graph.serialize()
    assert json.loads(bytes(data))["version"] == 1 and json.loads(repr(graph))["nodes"][1]["kind"] == "layernorm"
    (again := cudnn.pygraph()).deserialize(new_handle(hardware), data)
    assert_normalises(again, hardware, 12)
    (again := new_graph(hardware)).deserialize(repr(graph))
    assert again.get_execution_plan_count() == 0
    again.build(A)
    assert_normalises(again, hardware, 12)
    newer = bytes(data).replace(b'"version": 1', b'"version": 2')
    for bad in (data[:-9], newer, b"\x80\x04K\x01.", [300], None, cudnn.create_kernel_cache().serialize()):
        with pytest.raises(ValueError, match="no graph that fusewright can read"):
            again.deserialize(bad)
    assert_normalises(again, hardware, 12)


def test_a_graph_that_was_saved_as_version_1(hardware):
    """Never write this file again. It has every kind of argument."""
    graph = new_graph(hardware)
    graph.deserialize((HERE / "data/cudnn-graph-1.json").read_bytes())
    x, y = randn(1, 2, 4, 8), moved(poison(2 * 4 * 16, torch.float32), hardware)
    graph.execute({"x": moved(x, hardware), "y": y}, workspace(graph, hardware))
    larger = F.interpolate(x, scale_factor=2)[:, :, ::2].double()
    scores = (larger @ larger.mT * 0.5).clamp(min=-1) * 3
    close(
        back(y).view(1, 2, 4, 16), scores.masked_fill(torch.ones(4, 4).triu(1).bool(), -torch.inf).softmax(3) @ larger
    )


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
def test_a_graph_is_built_for_a_device_that_is_not_here(hardware):
    text = cudnn.create_device_properties(0).serialize()
    assert cudnn.create_device_properties(text).serialize() == text
    ampere = cudnn.caches.device_properties(cuda_target(80, 108, 163 * 1024)).serialize()
    graph = cudnn.pygraph(
        io_data_type=T.FLOAT, compute_data_type=T.FLOAT, device_property=cudnn.create_device_properties(ampere)
    )
    graph.neg(x := graph.tensor([40], [1])).set_output(True).set_uid(9)
    graph.build(A)
    assert {execution.target.arch for execution in graph._executions.values()} == {80}
    (again := cudnn.pygraph()).deserialize(new_handle(hardware), graph.serialize())
    a, b = moved(torch.arange(40.0), hardware), moved(poison(40, torch.float32), hardware)
    again.execute({x: a, 9: b}, 0)
    assert torch.equal(b, -a)


def test_one_wave_of_blocks_is_promised_its_registers_though_sizes_are_symbolic():
    hopper = cudnn.caches.device_properties(cuda_target(90))
    graph = cudnn.pygraph("test", T.HALF, T.FLOAT, T.FLOAT, device_property=hopper)
    for item in graph.genstats(graph.tensor([128, 64, 56, 56], [200704, 1, 3584, 64])):
        item.set_output(True)
    graph.build_operation_graph()
    graph.create_execution_plans(A)
    assert "__launch_bounds__(256 BLOCKS(3))" in graph._supported(0).plan.kernels[0].source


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


def test_jit_graph_and_graph_cache(hardware):
    calls = []

    @cudnn.jit(heur_modes=cudnn.heur_mode.A)
    @cudnn.graph_cache(key_fn=lambda x: x.shape, maxsize=2)
    def negation(x):
        calls.append(len(x))
        with cudnn.graph(new_handle(hardware)) as (g, _):
            return g, [a := g.tensor_like(x), g.neg(a).set_output(True)]

    for n in (8, 16, 8, 24, 16, 8):
        x = moved(randn(n, dtype=torch.float16), hardware)
        graph, uids = negation(x)
        graph.execute(dict(zip(uids, (x, y := torch.zeros_like(x)), strict=True)), 0)
        assert torch.equal(y, -x)
    assert calls == [8, 16, 24, 8]


def test_the_wrapper_takes_arrays_and_allocates_outputs(hardware):
    x, w = (moved(randn(*shape, dtype=torch.float16), hardware) for shape in ((1, 24, 16), (1, 16, 8)))
    options = {"io_data_type": torch.float16, "intermediate_data_type": T.FLOAT, "compute_data_type": T.FLOAT}
    with cudnn.Graph(handle=new_handle(hardware), inputs=["matmul.0::0", w], outputs=["y"], **options) as graph:
        product = graph.matmul(x, B=w)
        graph.relu(product, name="last").set_output(True).set_name("y")
        with pytest.raises(ValueError, match="named 'last'"):
            graph.neg(product, name="last")
        with pytest.raises(RuntimeError, match="builds and runs itself"):
            graph.validate()
        with pytest.raises(RuntimeError, match="end of its"):
            graph(x, w)
    want = (x.double() @ w.double()).relu()
    close(graph(x, w), want)
    close(graph({"matmul.0::0": x, "matmul.0::B": w})["last::OUT_0"], want)
    for call, words in [
        (lambda: graph(x), "2 arrays"),
        (lambda: graph({"matmul.0::0": x}), "no array"),
        (lambda: graph.set_io_tuples([x], ["y"]), "must be among"),
        (lambda: graph.set_io_tuples([x, w], [product]), "virtual"),
        (lambda: cudnn.Graph(inputs="x"), "list"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def causal(x, w, bias):
    return F.silu(F.conv1d(F.pad(x, (w.shape[1] - 1, 0)), w[:, None], bias, groups=len(w)))


def test_causal_conv1d(hardware):
    x, w, bias, grad = arrays = [moved(randn(*shape), hardware) for shape in ((2, 6, 40), (6, 4), (6,), (2, 6, 40))]
    outputs = [torch.full_like(like, torch.nan) for like in (x, x, w, bias)]
    given, made = ([item.data_ptr() for item in items] for items in (arrays, outputs))
    cudnn.causal_conv1d_forward(0, *given[:3], made[0], 2, 6, 40, 4, 0, 1)
    cudnn.causal_conv1d_backward(0, *given, *made[1:], 2, 6, 40, 4, 0, 0, 1)
    want = [causal(x.double(), w.double(), bias.double()), *gradients(causal, grad, x, w, bias)]
    close(outputs, want)
    y = cudnn.ops.causal_conv1d(*(item.requires_grad_() for item in arrays[:3]), activation="silu")
    close([y.detach(), *torch.autograd.grad(y, arrays[:3], grad)], want)
    with pytest.raises(ValueError, match="data types"):
        cudnn.causal_conv1d_forward(0, *given[:3], made[0], 2, 6, 40, 4, 5, 1)
    with pytest.raises(ValueError, match="takes shapes"):
        cudnn.ops.causal_conv1d(x, w[:3])


def test_the_experimental_ops(hardware):
    ops, (token, weight) = (
        cudnn.experimental.ops,
        (moved(randn(*shape), hardware) for shape in ((1, 12, 16), (2, 16, 8))),
    )
    got = ops.moe_grouped_matmul(token, weight, moved(ints(0, 5, rank=3), hardware))
    close(got, torch.cat([token[:, :5].double() @ weight[0].double(), token[:, 5:].double() @ weight[1].double()], 1))
    q = moved(randn(1, 2, 12, 16), hardware)
    close(
        ops.scaled_dot_product_attention(q, q, q, is_causal=True),
        F.scaled_dot_product_attention(*[q.double()] * 3, is_causal=True),
    )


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
