"""A cuDNN graph's steps from validation to a plan: engines, filters, overrides, caches and saving."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fusewright import cudnn
from fusewright.backends.cuda.targets import cuda_target
from fusewright.cudnn import instances
from tests.cudnn.support import (
    A,
    NotSupported,
    T,
    back,
    close,
    kernels,
    moved,
    new_graph,
    new_handle,
    norm_graph,
    poison,
    poisoned,
    randn,
    run,
    small_graph,
    workspace,
)
from tests.support import HAS_GPU, HAS_NVRTC

HERE = Path(__file__).parents[1]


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


def test_a_run_time_scalar_does_not_depend_on_the_value_that_its_plan_was_made_for():
    def added(value):
        def describe(g, x):
            return g.add(x, g.tensor_scalar(value, cudnn.scalar_type.RUNTIME_PARAM).set_data_type(T.INT64))

        return run("cpu", describe, torch.zeros(1, dtype=torch.int64), io=T.INT64, compute=T.INT64).item()

    assert [added(2.5), added(2**60 + 1)] == [2, 2**60 + 1]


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
