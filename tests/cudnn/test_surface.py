"""The cuDNN front end's names, signatures and examples, against those of NVIDIA's frontend."""

import inspect
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from fusewright import cudnn
from tests.cudnn.support import (
    SURFACE,
    TRAINING,
    T,
    new_graph,
)

HERE = Path(__file__).parents[1]
EXAMPLES = sorted(HERE.parent.glob("examples/cudnn/*.py"))
#: The classes that only C++ has, and our method for each.
ADDED = {
    "BN_finalize": "bn_finalize", "DBN_weight": "dbn_weight", "Matmul_fp8": "matmul_fp8", "Rng": "rng",
    "Resample": "resample", "Softmax": "softmax", "DiagonalBandMask": "diagonal_band_mask",
    "PagedCacheLoad": "paged_cache_load",
}  # fmt: skip
CLASSES = {name.removesuffix("_attributes"): methods for name, methods in SURFACE["cpp_attribute_classes"].items()}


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
