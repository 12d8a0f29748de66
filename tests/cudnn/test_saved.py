"""Saved graphs, kernel caches and device properties, after random damage. Each runs rightly, or is refused."""

import contextlib
import copy
import enum
import functools
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright import cudnn
from fusewright.backends.cuda.targets import cuda_target
from fusewright.runtime.memory import view
from tests.cudnn.support import A, T, new_graph
from tests.cudnn.test_refusals import TWINS, Making
from tests.front_support import seeds

ODD = [
    *(None, True, False, 0, -1, 2**31, 2**47, 2**62, -(2**63), 10**30, 10**400, 1.0, 0.5, 1e308, math.nan, -math.inf),
    *("", "x", "FLOAT", "\0\ud800", [], [[]], [0] * 40, [None], {}, {"tensor": 10**6}, {"tensor": -1}),
    *({"float": "nan"}, {"enum": "enum.Enum"}, {"enum": "data_type"}, {"scores": [1]}, {"scores": [0, 0]}),
    *({"slice": [2**62, -(2**62), 2**62]}, {"fraction": [1, 0]}, {"fraction": [1, 2**62]}, {"tensor": 0, "float": 1}),
    {"slice": [1, 2, 3, 4]},
]  # fmt: skip
#: Text that json.dumps cannot write, by the string that stands in for it until the end.
RAW = {"DEEP": "[" * 5000 + "]" * 5000, "NESTED": "[" * 400 + "]" * 400, "DIGITS": "9" * 5000, "POWER": "1e99999"}
FENCE = 64


def places(value):
    """Each container, with each of its keys."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in ((value, key), *places(value[key]))]


def neighbour(rng, value):
    """One of the same kind, which stands a chance of loading."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice([value + 1, value - 1, value * 2, -value, 0, 1, rng.randrange(8), 2**62])
    if isinstance(value, float):
        return rng.choice([0.0, -value, 1e300, math.inf, math.nan])
    if isinstance(value, list):
        return rng.choice([value[::-1], value[1:], value + value[-1:], rng.sample(value, len(value))])
    if isinstance(value, str):
        owner = getattr(cudnn, value.partition(".")[0], None) if "." in value else None
        members = [f"{owner.__name__}.{x.name}" for x in owner] if isinstance(owner, enum.EnumType) else []
        alike = [names for names in (members, T.__members__, UNARY, BINARY, cudnn.nodes.KINDS) if value in names]
        return rng.choice(list(alike[0])) if alike else value + "'"
    return rng.choice([0, 1, 2, 0.5, True, {"tensor": rng.randrange(4)}])


def add_a_fact(rng, tensors):
    facts = {
        "ragged_offset": rng.randrange(len(tensors)),
        "data_type": rng.choice(list(T)).name,
        "reordering": rng.choice(list(cudnn.tensor_reordering)).name,
        "value": rng.choice([2, 0.5, 300, 2**40, {"float": "nan"}, {"float": "inf"}]),
        **dict.fromkeys(["alignment", "vector_count", "vector_dimension", "uid"], rng.choice([0, 1, 2, 3, -5, 2**62])),
        **dict.fromkeys(["is_virtual", "is_pass_by_value", "is_constant"], rng.random() < 0.7),
        **{name: rng.choices([0, 1, 1, 2, 4, 8, -1], k=rng.randrange(5)) for name in ("dim", "stride")},
    }
    names = ["value", "is_pass_by_value", "data_type"] if rng.random() < 0.2 else [rng.choice(list(facts))]
    rng.choice(tensors).update({name: facts[name] for name in names})


def with_other_structure(rng, text):
    content = json.loads(text)
    if content.get("tensors") and rng.random() < 0.3:
        add_a_fact(rng, content["tensors"])
    for _ in range(rng.choice([1, 1, 1, 2, 3]) if content == json.loads(text) else rng.randrange(2)):
        (inside, key), (other, other_key), chance = *rng.choices(places(content), k=2), rng.random()
        if chance < 0.6:
            inside[key] = neighbour(rng, inside[key])
        elif chance < 0.85:
            inside[key] = copy.deepcopy(rng.choice([*ODD, *RAW, other[other_key]]))
        elif chance < 0.93:
            del inside[key]
        elif isinstance(inside, list):
            inside.insert(rng.randrange(len(inside)), copy.deepcopy(inside[key]))
        else:
            inside[f"TWICE{key}"] = rng.choice(ODD)
    text = json.dumps(content).replace("TWICE", "")
    return functools.reduce(lambda text, name: text.replace(f'"{name}"', RAW[name]), RAW, text).encode()


def with_other_bytes(rng, text):
    data = text.encode()
    start, end = sorted(rng.choices(range(len(data)), k=2))
    return rng.choice([
        data[:end],
        data[:start] + data[end:],
        data[:end] + data[start:],
        data[:end] + bytes([data[end] ^ 1 << rng.randrange(8)]) + data[end + 1 :],
        data[:end] + rng.randbytes(rng.randint(1, 4)) + data[end:],
    ])  # fmt: skip


def damaged(rng, text):
    return (with_other_bytes if rng.random() < 0.15 else with_other_structure)(rng, text)


UNARY = {"neg": np.negative, "abs": np.abs, "tanh": np.tanh, "sin": np.sin, "identity": np.positive}
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
REDUCTIONS = {"ADD": np.sum, "MUL": np.prod, "MAX": np.max, "MIN": np.min, "AVG": np.mean}
PLAIN_FACTS = {"name", "uid", "dim", "stride", "is_virtual", "alignment"}


def meaning(content, inputs):
    """Each tensor's value by its position, read from the document in NumPy; nothing if that says more than we know."""
    types = {*content["data_types"].values(), *(node["compute_data_type"] for node in content["nodes"])}
    if types - {"FLOAT", "NOT_SET"} or any(facts.keys() - PLAIN_FACTS for facts in content["tensors"]):
        return {}
    values = {at: x.astype(np.float64) for at, x in inputs.items()}
    for node in content["nodes"]:
        kind, given, output = node["kind"], node["arguments"], node["outputs"][0]
        operands = [values.get(inside[key]) for inside, key in places(given) if key == "tensor"]
        mode = given["mode"]["enum"].partition(".")[2] if kind == "reduction" else None
        if any(x is None or not x.size for x in operands):
            continue
        if kind in UNARY | BINARY:
            values[output] = (UNARY | BINARY)[kind](*operands)
        elif kind == "matmul" and operands[0].ndim == 2:
            values[output] = operands[0] @ operands[1]
        elif kind == "transpose":
            values[output] = operands[0].transpose([int(axis) for axis in given["permutation"]])  # false is 0
        elif kind == "slice":
            values[output] = operands[0][tuple(slice(*span["slice"]) for span in given.get("slices", []))]
        elif kind == "concatenate":
            values[output] = np.concatenate(operands, int(given["axis"]))
        elif mode in REDUCTIONS:
            axes = tuple(axis for axis, length in enumerate(content["tensors"][output]["dim"]) if length == 1)
            values[output] = REDUCTIONS[mode](operands[0], axes, keepdims=True)
    return values


def execute(graph, content, seed):
    """On random memory between fences, which only the outputs may change. Gives how many of those were compared."""
    instance, rng = graph._instance, np.random.default_rng(seed)
    translation, layouts = instance.translation, [x.layout for x in instance.declarations]
    dims = [item.get_dim() for item in graph._tensors]
    if max(*map(math.prod, dims), *(at.span[1] - at.span[0] for at in layouts)) > 10**5:
        return 0
    uids, pack, arrays, memories = [item.get_uid() for item in graph._tensors], {}, {}, []
    for slot, layout in zip((*translation.in_memory, *translation.by_value), layouts, strict=True):
        first, end = layout.span
        memories.append(memory := rng.integers(0, 256, end - first + 2 * FENCE, np.uint8))
        address = memory.ctypes.data + FENCE - first
        array = arrays[slot.tensor] = view(address, layout)
        array[...] = rng.normal(size=array.shape) if layout.dtype.kind == "f" else rng.integers(0, 2, array.shape)
        if instance.description.tensors[slot.tensor].value is None:
            pack[uids[slot.tensor]] = address
    written = [translation.in_memory[at].tensor for at in translation.graph.writes]
    before, old = [memory.copy() for memory in memories], {at: arrays[at].copy() for at in written}
    got = {}
    with contextlib.suppress(fw.FusewrightError):
        graph.execute(pack, None)
        got = {at: arrays[at].copy() for at in written}
    for at in got:
        arrays[at][...] = old[at]
    assert all(map(np.array_equal, memories, before))
    want = meaning(content, {at: x for at, x in arrays.items() if at not in written})
    for at in want.keys() & written:
        assert got[at].shape == want[at].shape
        np.testing.assert_allclose(got[at], want[at], rtol=0, atol=2e-5 * max(1, abs(want[at]).max()))
    return len(want.keys() & written)


def load_and_execute(data, seed):
    """A refusal leaves the graph as it was."""
    graph = new_graph()
    before = repr(graph)
    try:
        graph.deserialize(data)
    except fw.FusewrightError as error:
        assert repr(graph) == before and len(str(error)) < 2000
        return 0
    if not graph.get_execution_plan_count():
        try:
            graph.build(A)
        except fw.FusewrightError:
            return 0
    with np.errstate(all="ignore"):
        return execute(graph, json.loads(data), seed)


def plain_graph():
    """All of its nodes are known to `meaning`."""
    graph = new_graph()
    x, w, row = graph.tensor([4, 6], [6, 1]), graph.tensor([6, 4], [1, 6]), graph.tensor([1, 4], [4, 1])
    square = graph.tanh(graph.add(graph.matmul(x, w), row))
    both = graph.concatenate([graph.mul(square, graph.transpose(square, [1, 0])), graph.neg(x)], 1).set_output(True)
    part = graph.slice(both, [slice(1, 3), slice(0, 9, 2)])
    graph.reduction(part, cudnn.reduction_mode.ADD).set_dim([2, 1]).set_output(True)
    return graph


@functools.cache
def document_of(at):
    """The graph that meets one of the constraints. Those have nearly every kind of node and of tensor among them."""
    graph, (describe, good, *_) = Making(), TWINS[at].values
    found = describe(graph, good)
    (found[0] if isinstance(found, list) else found).set_output(True)
    return json.dumps(json.loads(repr(graph.graph)) | {"plan": {"engine": 0, "kernel_cfg": 0}})


@contextlib.contextmanager
def naming(seed, data):
    try:
        yield
    except Exception as error:
        error.add_note(f"seed {seed}: {data[:5000]}")
        raise


pytestmark = [pytest.mark.usefixtures("compiled_if_thorough"), pytest.mark.filterwarnings("ignore:.*compiler")]


def test_a_damaged_graph_is_refused_or_computes_what_it_now_says(request):
    (graph := plain_graph()).build(A)
    text, compared = bytes(graph.serialize()).decode(), 0
    for seed in seeds(request, 10):
        with naming(seed, data := damaged(random.Random(seed), text)):
            compared += load_and_execute(data, seed)
    assert compared


def test_a_score_function_is_not_taken_for_a_list_of_tensors():
    (graph := plain_graph()).build(A)
    content = json.loads(bytes(graph.serialize()))
    concatenate = next(node for node in content["nodes"] if node["kind"] == "concatenate")
    concatenate["arguments"]["inputs"] = {"scores": [0, 0]}
    with pytest.raises(fw.FusewrightError, match="a list of"):
        new_graph().deserialize(json.dumps(content).encode())


def test_damaged_graphs_of_every_kind_are_refused_or_write_only_their_outputs(request):
    version_1 = (Path(__file__).parents[1] / "data").joinpath("cudnn-graph-1.json").read_text()
    for seed in seeds(request, 6):
        rng = random.Random(seed)
        text = version_1 if rng.random() < 0.1 else document_of(rng.randrange(len(TWINS)))
        with naming(seed, data := damaged(rng, text)):
            load_and_execute(data, seed)


def test_block_scales_that_have_lost_their_dim_are_refused():
    graph = new_graph()
    x, scales = graph.tensor([4, 64], [64, 1]), graph.tensor([4, 4], [4, 1])
    graph.neg(graph.block_scale_dequantize(x, scales, [16])).set_output(True)
    graph.build(A)
    content = json.loads(bytes(graph.serialize()))
    del content["tensors"][1]["dim"]
    with pytest.raises(fw.ArgumentError, match="needs a dim and a stride"):
        new_graph().deserialize(json.dumps(content))


def test_a_damaged_kernel_cache_is_refused_and_stays_empty_or_can_be_saved_again(request):
    graph = new_graph(kernel_cache=(cache := cudnn.create_kernel_cache()))
    graph.neg(graph.tensor([4, 6], [6, 1])).set_output(True)
    graph.build(A)
    content = json.loads(cache.serialize())
    text = json.dumps(content | {"graphs": content["graphs"] * 2})
    for seed in seeds(request, 4):
        cache = cudnn.create_kernel_cache()
        with naming(seed, data := damaged(random.Random(seed), text)):
            try:
                cache.deserialize(data)
            except fw.FusewrightError:
                assert not json.loads(cache.serialize())["graphs"]
            else:
                cudnn.create_kernel_cache().deserialize(cache.serialize())


def test_damaged_device_properties_are_refused_or_can_be_planned_for(request):
    text, planned = cudnn.caches.device_properties(cuda_target(80, 108, 163 * 1024)).serialize(), 0
    for seed in seeds(request, 2):
        data = damaged(random.Random(seed), text).decode(errors="replace")
        with naming(seed, data), contextlib.suppress(fw.FusewrightError):
            graph = cudnn.pygraph(
                "test", T.HALF, T.FLOAT, T.FLOAT, device_property=cudnn.create_device_properties(data)
            )
            x = graph.tensor([512, 512], [512, 1])
            graph.softmax(graph.matmul(x, x))[0].set_output(True)
            graph.build()
            graph.create_execution_plans(A)
            graph.check_support()
            planned += 1
    assert planned
