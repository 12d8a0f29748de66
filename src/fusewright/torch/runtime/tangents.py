"""Handles backward passes in which some of a graph's outputs have no gradient.

Eager skips the autograd nodes that only such outputs reach. A compiled graph is one node, and gets zeros for them. It
would compute `0 * inf` where eager computes nothing, and give zeros where eager leaves `.grad` as None. So a hook notes
which outputs have no gradient, and the backward graph is compiled again without their nodes.

Where such a gradient is only added to another, as for the logits beside a loss, its zeros are one number broadcast.
"""

from __future__ import annotations

import collections
import functools
import threading
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.eval_frame import skip_code
from torch._functorch._aot_autograd.descriptors import TangentAOTInput
from torch._functorch._aot_autograd.schemas import OutputType
from torch.autograd.function import BackwardCFunction

from fusewright.fusion.ordering import reached
from fusewright.torch.aliasing import is_view
from fusewright.torch.fx_utils import copied, insert_call
from fusewright.torch.metadata import leaves
from fusewright.torch.runtime.host_code import Run

aten = torch.ops.aten
#: Besides views, these keep zeros as they are.
_COPIES = (aten._to_copy.default, aten.clone.default)
#: The key in an autograd node's metadata that says that `_propagate_none` has handled it and all nodes after it.
_VISITED = "fusewright_visited"
_AUTOGRAD_NODE = "fusewright_autograd_node"


def mark_autograd_nodes(backward: fx.Graph) -> None:
    """Numbers alike the ops of one autograd node that may be the user's, and so may be nonlinear in its gradients.

    An op of PyTorch's own derivatives stands alone, and so does each sum of gradients between nodes.
    """
    for node in backward.nodes:
        calls = [call for _, call in node.meta.get("fwd_source_fn_stack") or ()]
        is_builtin = bool(calls) and all(isinstance(call, types.BuiltinFunctionType) for call in calls)
        if not is_builtin and not node.meta.get("is_gradient_acc") and "seq_nr" in node.meta:
            node.meta[_AUTOGRAD_NODE] = node.meta["seq_nr"]


def _autograd_node(node: fx.Node) -> Any:
    return node.meta.get(_AUTOGRAD_NODE, node)


def _reached(starts: Iterable[fx.Node], companions: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    """The tensors that are computed from `starts`, and the companions of each."""

    def following(node: fx.Node) -> Iterable[fx.Node]:
        others = (*node.users, *companions(node))
        return (other for other in others if other.op != "output" and leaves(other.meta.get("val"), torch.Tensor))

    return reached(starts, following)


def _skipped(tangents: Sequence[fx.Node], absent: Collection[str]) -> set[fx.Node]:
    """The ops that eager would not run. An autograd node runs whole if any of its outputs has a gradient."""
    dependent = _reached(tangents, lambda _: ())
    ops = collections.defaultdict(list)
    for node in dependent.difference(tangents):
        ops[_autograd_node(node)].append(node)
    present = (tangent for tangent in tangents if tangent.name not in absent)
    return dependent - _reached(present, lambda node: () if node in tangents else ops.pop(_autograd_node(node), ()))


def without(graph: fx.Graph, names: Collection[str], absent: Collection[str]) -> tuple[fx.Graph, bool] | None:
    """The backward graph without the `absent` tangents, and whether it gives fewer gradients. None if unchanged."""
    graph = copied(graph)
    skipped = _skipped([node for node in graph.find_nodes(op="placeholder") if node.name in names], absent)
    output = graph.output_node()
    gives_fewer = not skipped.isdisjoint(output.all_input_nodes)
    computed = [node for node in skipped if not (node.op == "placeholder" or is_view(node))]
    if not gives_fewer and all(node.target in _COPIES for node in computed):
        return None
    output.args = fx.node.map_arg(output.args, lambda node: None if node in skipped else node)
    for node in sorted(skipped):
        users = [user for user in node.users if user not in skipped]
        if users and node.op != "placeholder":
            with node.meta["val"].fake_mode, enable_python_dispatcher():
                zeros = insert_call(min(users), aten.zeros_like.default, node)
            for user in users:
                user.replace_input_with(node, zeros)
    graph.eliminate_dead_code()
    return graph, gives_fewer


def _none_for_none(results: Sequence[Any], gradients: Sequence[Any]) -> Any:
    return (None,) * len(results) if set(map(type, gradients)) == {type(None)} else None


class _UnlessNone(NamedTuple):
    """Wraps a tensor's hook, since eager does not call it if the tensor gets no gradient."""

    hook: Callable[[Any], Any]

    def __call__(self, gradient: Any) -> Any:
        return None if gradient is None else self.hook(gradient)


def _propagate_none(node: Any) -> None:
    """Prepares the nodes after this one, which eager might not run at all, for a gradient of None.

    Python's autograd functions, such as the graphs before a graph break, would take it for zeros.
    """
    waiting = [node]
    while waiting:
        for following, _ in waiting.pop().next_functions:
            if isinstance(following, torch._C._functions.AccumulateGrad):
                hooks = following.variable._backward_hooks or {}
                hooks.update({key: _UnlessNone(hook) for key, hook in hooks.items() if type(hook) is not _UnlessNone})
            elif following is not None and _VISITED not in following.metadata:
                following.metadata[_VISITED] = True
                waiting.append(following)
                if isinstance(following, BackwardCFunction):
                    following.register_hook(_none_for_none)


class Tangents(NamedTuple):
    """The incoming gradients of one compiled graph. `positions` maps each one's name to its output's position.

    The graph does nothing with those in `only_added` but add them to other gradients, so any strides will do for them.
    """

    positions: Mapping[str, int]
    only_added: Sequence[str]

    @classmethod
    def of(cls, joint: fx.Graph, results: int) -> Tangents | None:
        """None for a single gradient, and where effect tokens or tensor subclasses change the outputs' positions."""
        outputs = joint.output_node().meta["desc"][:results]
        inputs = {node.name: node.meta.get("desc") for node in joint.find_nodes(op="placeholder")}
        if any(word in type(x).__name__ for x in (*inputs.values(), *outputs) for word in ("Subclass", "Token")):
            return None
        positions = {output: position for position, output in enumerate(outputs)}
        tangents = {name: x.output for name, x in inputs.items() if isinstance(x, TangentAOTInput)}
        if len(tangents) < 2 or not all(output in positions for output in tangents.values()):
            return None
        given = (node for node in joint.find_nodes(op="placeholder") if node.name in tangents)
        only_added = [node.name for node in given if {user.target for user in node.users} == {aten.add.Tensor}]
        return cls({name: positions[output] for name, output in tangents.items()}, only_added)


def own_outputs(outputs: Sequence[Any]) -> list[int]:
    """The positions of the results that have the graph's autograd node, from AOTAutograd's descriptions of all."""
    of_inputs = (OutputType.alias_of_input, OutputType.is_input)
    return [at for at, x in enumerate(outputs) if x.requires_grad and x.output_type not in of_inputs]


class AbsentTangents:
    """Tells a graph's backward pass which of its tangents autograd did not compute."""

    def __init__(self, tangents: Tangents) -> None:
        self._positions, self._only_added = tangents.positions, frozenset(tangents.only_added)
        self._noted = threading.local()  # a node's hook runs just before it, in the same thread

    def _note(self, gradients: Sequence[Any]) -> None:
        if not torch.compiler.is_compiling():  # compiled autograd traces hooks, and runs the backward graph itself
            absent: tuple[str, ...] = ()
            for name, at in self._positions.items():
                if gradients[at] is None:
                    absent += (name,)
            self._noted.absent = absent
            if absent:
                torch._C._current_autograd_node().set_materialize_grads(not self._only_added.issuperset(absent))

    def watched(self, compiled: Callable[..., Any], own: Sequence[int]) -> Callable[..., Any]:
        """Wraps `compiled` to hook its autograd node, which it finds among its `own_outputs`."""
        note = self._note

        def run(*args: Any) -> Any:
            results = compiled(*args)
            for at in own:
                node = results[at].grad_fn
                if not isinstance(node, BackwardCFunction) and results[at]._base is not None:
                    node = results[at]._base.grad_fn
                if isinstance(node, BackwardCFunction):
                    node.register_prehook(note)
                    break
            return results

        return run

    def backward(self, names: Sequence[str], whole: Run, compile_part: Callable[..., tuple[Run, bool] | None]) -> Run:
        """Wraps `whole`, which runs the backward graph when every output has a gradient. `names` are its inputs'.

        `compile_part` takes the absent tangents, and compiles what `without` gives for them.
        """

        @functools.lru_cache(maxsize=64)
        def lacking(absent: tuple[str, ...]) -> tuple[Run, bool]:
            return compile_part(absent) or (whole, False)

        def run(args: list[Any]) -> Any:
            absent = vars(self._noted).pop("absent", None)
            if not absent:
                return whole(args)
            node = torch._C._current_autograd_node()
            for name in (name for name in absent if name in names and args[names.index(name)] is None):
                like = node._input_metadata[self._positions[name]]
                args[names.index(name)] = torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)
            part, gives_fewer = lacking(absent)
            if gives_fewer:
                _propagate_none(node)
            return part(args)

        return run


# Dynamo would compile these hooks where a compiled function calls `backward`.
for _hook in (AbsentTangents._note, _none_for_none, _UnlessNone.__call__):
    skip_code(_hook.__code__)
