"""Calls an inference graph's program without AOTAutograd's runtime wrappers, which take longer than a replay does.

Of their work, most inference graphs need only this: subclasses are unwrapped, grad mode and autocast are disabled,
written inputs get new versions, and outputs' dynamic sizes are marked for the next graph.
"""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import fx
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType
from torch._subclasses.fake_tensor import FakeTensor

from fusewright.torch.capture.input_overlap import InputChecks, inner_values, is_symbolic
from fusewright.torch.metadata import leaves
from fusewright.torch.runtime.graph_cache import GraphCache, Replays
from fusewright.torch.runtime.host_code import Run
from fusewright.torch.runtime.matching import picker
from fusewright.torch.runtime.wrappers import outside_autocast, without_grad

_PLAIN = {torch.Tensor, torch.nn.Parameter, FakeTensor, torch.SymInt, int}


def _unwrapper(sources: Sequence[tuple[int, str]], count: int) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from a call's `count` arguments to the values at these positions and attribute paths.

    It reads the attributes on every call, since a subclass may have been given another inner tensor. The weights of a
    model share a few paths, so each loop runs in C.
    """
    if list(sources) == [(at, "") for at in range(count)]:
        return list
    by_path = collections.defaultdict(list)
    for at, path in sources:
        if path:
            by_path[path].append(at)
    getters = [(operator.attrgetter(path), picker(positions)) for path, positions in by_path.items()]
    found = [(at, "") for at in range(count)] + [(at, path) for path in by_path for at in by_path[path]]
    places = {source: place for place, source in enumerate(found)}
    in_order = picker([places[source] for source in sources])

    def unwrap(args: Sequence[Any]) -> list[Any]:
        values = list(args)
        for inner, pick in getters:
            values += map(inner, pick(args))
        return list(in_order(values))

    return unwrap


def _dynamic_marker() -> Callable[[Any, set[int]], None]:
    name = "mark_dynamo_propagated_dynamic_indices"
    marker: Callable[[Any, set[int]], None] = getattr(runtime_wrappers, name, None) or (
        runtime_wrappers.maybe_mark_dynamic_helper  # its name in torch 2.11
    )
    return marker


def is_possible(
    module: fx.GraphModule, kinds: Sequence[type], inputs: Sequence[Any], graph: fx.Graph, metadata: Any
) -> bool:
    """Whether the ATen graph takes just the values in the inputs, makes its own writes, and returns new plain tensors.

    `module` is Dynamo's graph and `kinds` are the types of its arguments. `inputs` and `metadata` are AOTAutograd's.
    """
    results = module.graph.output_node().args[0]
    if not isinstance(results, tuple | list) or not len(kinds) == len(inputs) == len(metadata.input_info):
        return False
    examples = leaves([node.meta.get("example_value") for node in leaves(results, fx.Node)], torch.Tensor)
    wrappers = {type(x) for x in inputs if hasattr(x, "__tensor_flatten__")}
    changes_tensor = (
        x.mutates_metadata or x.mutates_storage_metadata or x.mutation_inductor_storage_resize
        for x in metadata.input_info
    )
    return (
        _PLAIN.union(wrappers).issuperset(kinds)
        and _PLAIN.issuperset(map(type, examples))
        and len(graph.find_nodes(op="placeholder")) == sum(len(list(inner_values(x))) for x in inputs)
        and not any(changes_tensor)
        and not metadata.num_mutated_inp_runtime_indices
        and len(graph.output_node().args[0]) == len(results) == len(metadata.output_info)
        and all(x.output_type is OutputType.non_alias for x in metadata.output_info)
        and metadata.grad_enabled_mutation is None
    )


class DirectCall(NamedTuple):
    """How to call a graph that `is_possible` accepts."""

    sources: Sequence[tuple[int, str]]  # for each of the graph's inputs, an argument's position and an attribute path
    arguments: int
    written: Sequence[int]  # positions among the sources
    versioned: Sequence[int]  # positions among the arguments
    dynamic: Sequence[tuple[int, Sequence[int]]]  # outputs, each with its dynamic axes

    @classmethod
    def for_graph(cls, inputs: Sequence[Any], graph: fx.Graph, metadata: Any) -> Self:
        """It removes the graph's unused inputs, so that no call spends on them."""
        sources = [(at, path) for at, x in enumerate(inputs) for path, _ in inner_values(x)]
        used = []
        for source, node in zip(sources, graph.find_nodes(op="placeholder"), strict=True):
            value = node.meta.get("val")
            if node.users or not torch.is_tensor(value) or is_symbolic(value):  # sizes may be computed from it
                used.append(source)
            else:
                graph.erase_node(node)
        written = [place for place, (at, _) in enumerate(used) if metadata.input_info[at].mutates_data]
        dynamic = [(at, sorted(x.dynamic_dims)) for at, x in enumerate(metadata.output_info) if x.dynamic_dims]
        return cls(used, len(inputs), written, metadata.mutated_graph_handled_indices_seen_by_autograd, dynamic)

    def of(
        self, run: Run, traced: Sequence[Any], eager: Callable[..., Any], overlapping: Callable[..., Any]
    ) -> Callable[..., Any]:
        """A function of Dynamo's arguments. `eager` and `overlapping` run the calls that `InputChecks` diverts.

        `traced` are the fake arguments, which are read only if the graph writes any.
        """
        unwrap, versioned = _unwrapper(self.sources, self.arguments), picker(self.versioned)
        checks = InputChecks(unwrap(traced), self.written, True, False) if self.written else None
        dynamic = [(at, set(axes)) for at, axes in self.dynamic]
        repeat = run.repeat if isinstance(run, GraphCache | Replays) else None
        run = without_grad(outside_autocast(run) if torch._C._is_any_autocast_enabled() else run)
        mark_dynamic = _dynamic_marker()

        def call(*args: Any) -> Any:
            inputs = unwrap(args)
            try:
                outputs = repeat(inputs) if repeat else None
                if outputs is None:
                    if checks and (diversion := checks.diversion(inputs, eager, overlapping)):
                        return diversion(*args)
                    outputs = run(inputs)
            finally:  # by now, a GPU has work to do
                if checks:
                    torch._C._increment_version(versioned(args))
            for at, axes in dynamic:
                mark_dynamic(outputs[at], axes)
            return outputs

        return call
