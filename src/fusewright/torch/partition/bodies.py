"""Finds the bodies of higher-order ops such as `cond`, so that each becomes a program of its own.

`prepare_bodies` only adds to nodes' meta, so PyTorch's partitioner and compiled autograd still see their own ops.
`call_bodies` later replaces each of those with its function in `runtime/control_flow.py`.
"""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import torch
from torch import fx
from torch._prims_common import clone_preserve_strides

from fusewright.torch.aliasing import alias_users, base_of, is_written, mutates
from fusewright.torch.fx_utils import copied, insert_traced, is_random
from fusewright.torch.metadata import leaves
from fusewright.torch.partition import auto_functionalized
from fusewright.torch.runtime import control_flow

#: The host reads a predicate to run these.
_BRANCHING = (control_flow.cond, control_flow.while_loop, control_flow.while_loop_stack_output)
_RUNNERS = {
    function.__name__: function
    for function in (*_BRANCHING, control_flow.invoke_subgraph, control_flow.scan, control_flow.map_impl)
}
_BODY, _IS_PREPARED = "fusewright_body", "fusewright_is_prepared"


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """A subgraph after its rewrites. The module has its constants. All calls of one subgraph share this object."""

    module: fx.GraphModule
    graph: fx.Graph


class Compiled(Protocol):
    """A body's program. `dtypes` has the real dtypes of its results, by their nodes' names."""

    code: Any  # its `HostCode`
    dtypes: dict[str, Any]


#: Compiles a graph, given its module and the real dtypes of its inputs by name.
Compiler: TypeAlias = Callable[[fx.GraphModule, fx.Graph, Mapping[str, Any]], Compiled]


def _op(node: fx.Node) -> Any:
    """The node's target, or the higher-order op that it wraps because a body writes to an operand."""
    return node.args[0] if "_op_schema" in node.kwargs else node.target


def _runner(op: Any) -> Callable[..., Any] | None:
    return _RUNNERS.get(op.name()) if isinstance(op, torch._ops.HigherOrderOperator) else None


def prepare_bodies(
    module: fx.GraphModule, graph: fx.Graph, prepare: Callable[[fx.GraphModule, fx.Graph], None]
) -> None:
    """Applies `prepare` to a copy of each body, unless it is one pass of a joint graph that has been prepared."""
    known: dict[fx.GraphModule, Body] = {}
    for node in graph.nodes:
        node.meta[_IS_PREPARED] = True
        if not _runner(_op(node)):
            continue
        if _op(node) is not node.target:
            auto_functionalized.note_schema(module, node)
        for source in (x for x in node.all_input_nodes if x.op == "get_attr"):
            subgraph = operator.attrgetter(source.target)(module)
            if isinstance(subgraph, fx.GraphModule):
                if subgraph not in known:
                    known[subgraph] = Body(subgraph, copied(subgraph.graph))
                    if not any(_IS_PREPARED in x.meta for x in subgraph.graph.nodes):
                        prepare(subgraph, known[subgraph].graph)
                source.meta[_BODY] = known[subgraph]


def body_of(node: fx.Node) -> Body | None:
    body: Body | None = node.meta.get(_BODY)
    return body


def nested_nodes(graph: fx.Graph) -> Iterator[fx.Node]:
    """The nodes of the graph, and of the bodies within it at any depth."""
    yield from graph.nodes
    for body in dict.fromkeys(filter(None, map(body_of, graph.nodes))):
        yield from nested_nodes(body.graph)


def random_calls(graph: fx.Graph) -> Iterator[fx.Node]:
    """The calls whose bodies draw random numbers."""
    for source in filter(body_of, graph.nodes):
        if any(map(is_random, nested_nodes(source.meta[_BODY].graph))):
            yield from source.users


def is_call(node: fx.Node) -> bool:
    return node.target in _RUNNERS.values()


def branches(node: fx.Node) -> bool:
    """Whether the node is a `cond` or a `while_loop`, before or after `call_bodies`."""
    return (_runner(_op(node)) or node.target) in _BRANCHING


def bodies_of(call: fx.Node) -> list[fx.Node]:
    """The nodes that stand for the call's bodies. The last one gives its results."""
    return [x for x in call.args if isinstance(x, fx.Node) and body_of(x)]


def parameters(call: fx.Node, body: Body) -> dict[fx.Node, Any]:
    """Each of the body's inputs, with the call's operand that it takes, whole or a row at a time."""
    if call.target is control_flow.invoke_subgraph:
        operands = call.args[2:]
    else:
        operands = [x for part in call.args if isinstance(part, list | tuple) for x in part]
    return dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))


def _copy_saved_state(call: fx.Node, body: Body) -> None:
    """A forward body may save a view of an operand. That must not lie in an input that later calls write."""
    returned = set(map(base_of, body.graph.output_node().all_input_nodes))
    for parameter, operand in parameters(call, body).items():
        is_saved = parameter in returned and torch.is_tensor(parameter.meta.get("val")) and not is_written(parameter)
        if is_saved and any(map(mutates, (base_of(operand), *alias_users(base_of(operand))))):
            call.replace_input_with(operand, insert_traced(call, operand.meta["val"], clone_preserve_strides, operand))


def call_bodies(graph: fx.Graph) -> None:
    auto_functionalized.unwrap_higher_order_ops(graph)
    for node in list(graph.nodes):
        runner = _runner(node.target)
        if runner is None or not bodies_of(node) or node.kwargs.keys() - {"mutated_arg_indices"}:
            continue
        if runner is not control_flow.invoke_subgraph and len(node.args) != len(inspect.signature(runner).parameters):
            continue
        node.target, node.kwargs = runner, {}
        for source in bodies_of(node):
            if len(source.users) > 1:  # its program depends on the call's dtypes
                with graph.inserting_before(node):
                    node.replace_input_with(source, graph.node_copy(source))
        if runner is control_flow.invoke_subgraph:
            _copy_saved_state(node, node.args[0].meta[_BODY])


class Programs:
    """Compiles each body once for all the calls whose operands have the same dtypes, and adds it to `programs`."""

    def __init__(self, compiler: Compiler, programs: dict[fx.Node, Compiled]) -> None:
        self._compiler, self._programs = compiler, programs
        self._known: dict[tuple[Any, ...], Compiled] = {}

    def compile(self, call: fx.Node, real_dtype: Callable[[Any], Any]) -> list[Any]:
        """Returns the real dtype of each of the call's results, or None where that is not known."""
        for source in bodies_of(call):
            body = source.meta[_BODY]
            found = {x.name: real_dtype(operand) for x, operand in parameters(call, body).items()}
            dtypes = {name: dtype for name, dtype in found.items() if dtype}
            key = body, *dtypes.items()
            if key not in self._known:
                self._known[key] = self._compiler(body.module, copied(body.graph), dtypes)
            self._programs[source] = self._known[key]
        results = leaves(body.graph.output_node().args[0], fx.Node | int | float | None)
        return [self._known[key].dtypes.get(x.name) if isinstance(x, fx.Node) else None for x in results]
