"""Compiles an ATen graph to the steps of its host code, which call our regions and PyTorch's ops."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.api.specializations import Settings
from fusewright.fusion.ordering import reached
from fusewright.runtime.executable import Settled
from fusewright.torch import custom_ops, fallbacks, locations
from fusewright.torch.aliasing import alias_users, base_of, is_view, is_written, mutates
from fusewright.torch.metadata import TensorMetadata, device_of, mapped
from fusewright.torch.partition import bodies, passes
from fusewright.torch.partition.cast_batching import batch_casts
from fusewright.torch.partition.decode import copy_write_indices
from fusewright.torch.partition.operator_support import OperatorSupport, Role
from fusewright.torch.partition.reinplacing import leave_writes_to_pytorch, reinplace
from fusewright.torch.partition.row_major import store_rows_for_norms
from fusewright.torch.partition.segments import group_nodes, has_no_tensor_inputs
from fusewright.torch.partition.symbolic_sizes import sizes_from_inputs
from fusewright.torch.runtime.host_code import Call, CollapsedView, HostCode, RegionCall, Variable
from fusewright.torch.runtime.region import OpCall, Parameter, Ref, RegionSpec

aten = torch.ops.aten
#: The host runs nodes with these roles when their results are first needed.
_ON_DEMAND = (Role.INLINE, Role.HOST)


class _Subgraph(NamedTuple):
    """A group of nodes with the views that it inlines, and the values that it takes from outside."""

    steps: list[fx.Node]
    writes: list[fx.Node]
    inputs: list[fx.Node]
    device: Any


def _subgraph(group: Sequence[fx.Node], support: OperatorSupport) -> _Subgraph:
    device = support.device(group[0])

    def is_inlined(node: fx.Node) -> bool:
        fuses = support.roles[node] is Role.INLINE or has_no_tensor_inputs(node, support)
        return fuses and support.device(node) == device

    # What is inlined goes just before its first user, so that layers which share a view still list it alike.
    inside: dict[fx.Node, None] = {}
    waiting = sorted(group, key=lambda node: (is_inlined(node), node), reverse=True)
    while waiting:
        missing = [x for x in waiting[-1].all_input_nodes if x not in inside and is_inlined(x)]
        if missing:
            waiting.append(missing[0])
        else:
            inside[waiting.pop()] = None
    ordered = list(inside)
    writes = [node for node in ordered if node.target is aten.copy_.default]
    inputs = dict.fromkeys(arg for node in ordered for arg in node.all_input_nodes if arg not in inside)
    tensors_first = sorted(inputs, key=lambda x: support.device(x) != device)
    return _Subgraph([node for node in ordered if node not in writes], writes, tensors_first, device)


def _may_have_own_version(node: fx.Node) -> bool:
    """Whether the view can do without its base's version counter. A collapsed view has one of its own."""
    root = base_of(node)

    def returned(x: fx.Node) -> int:
        return sum(user.op == "output" for user in alias_users(x))

    if any(map(mutates, alias_users(node))):
        return False
    is_own = root.op == "call_function" and not mutates(root)
    return not returned(node) or (is_own and returned(root) == 1)


def _collapse_views(node: fx.Node, support: OperatorSupport) -> tuple[fx.Node, CollapsedView] | None:
    """Collapses a chain of views into one host call, which skips the dispatcher.

    Returns the node at the start of the chain, and the view of it. None if that is not safe.
    """
    chain, base = list[fx.Node](), node
    while support.roles[base] is Role.INLINE and is_view(base) and len(base.all_input_nodes) == 1:
        chain.insert(0, base)
        base = base.args[0]
    old, new = base.meta.get("val"), node.meta.get("val")
    if not chain or not (torch.is_tensor(old) and torch.is_tensor(new) and old.dtype == new.dtype):
        return None
    numbers = [n for x in (old, new) for n in (*x.shape, *x.stride(), x.storage_offset())]
    if not all(type(n) is int for n in numbers) or not old.numel() or not _may_have_own_version(node):
        return None
    layout = tuple(new.shape), new.stride(), new.storage_offset() - old.storage_offset()
    if old.untyped_storage()._cdata != new.untyped_storage()._cdata or layout[2] < 0:
        return None
    calls = [(x.target, x.args[1:], dict(x.kwargs)) for x in chain]
    return base, CollapsedView(tuple(old.shape), old.stride(), layout, calls)


class Program:
    """A compiled graph. `code.run` takes a list of the inputs and empties it, so that each is freed at its last use.

    The module has the graph's constants. With `is_inference`, nothing is saved for a backward pass, so a written input
    can stand for its new value. `dtypes` has the real dtypes of a backward graph's saved inputs, by name; they come
    from the `dtypes` attribute of the forward program.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        graph: fx.Graph,
        is_inference: bool,
        dtypes: Mapping[str, Any],
        settings: Settings,
        library_calls: bool | None,
    ) -> None:
        for rewrite in (passes.drop_discards, passes.merge_seeds, sizes_from_inputs):
            rewrite(graph)
        reinplace(graph, may_return=is_inference)
        bodies.call_bodies(graph)

        def compile_body(owner: fx.GraphModule, body: fx.Graph, given: Mapping[str, Any]) -> Program:
            return Program(owner, body, False, given, settings, library_calls)

        support = OperatorSupport(graph, dtypes, library_calls, settings.batch_invariant, compile_body)
        leave_writes_to_pytorch(graph, support)
        passes.drop_unused(graph, support)
        copy_write_indices(graph, support)
        store_rows_for_norms(graph, support)
        if library_calls is not False:
            batch_casts(graph, support)
        results = (node for node in graph.output_node().all_input_nodes if node in support.validated)
        self.dtypes = {node.name: support.metadata(node).dtype for node in results}
        self._module, self._support, self._is_inference, self._settings = module, support, is_inference, settings
        given = graph.find_nodes(op="placeholder")
        self._variables = {node: Variable(number) for number, node in enumerate(given)}
        #: The devices on which one of our kernels has been launched since PyTorch last ran an op.
        self._launched: set[Any] = set()
        self.code = HostCode(len(given))
        self._write(graph)

    def _write(self, graph: fx.Graph) -> None:
        support = self._support
        steps = [x if isinstance(x, fx.Node) else _subgraph(x, support) for x in group_nodes(graph, support)]
        output = graph.output_node()
        read = [arg for x in (*steps, output) for arg in (x.inputs if isinstance(x, _Subgraph) else x.all_input_nodes)]
        #: The nodes that must exist as tensors: those that a step reads, and those from which the host makes them.
        self._stored = reached(read, lambda node: node.all_input_nodes if support.roles[node] in _ON_DEMAND else ())
        written = {base_of(node.args[0]) for node, role in support.roles.items() if role is Role.WRITE}
        self._unwritten = {node for node in graph.nodes if node.op in ("placeholder", "get_attr")} - written
        for step in steps:
            if isinstance(step, _Subgraph):
                self._region(step)
            else:
                self._call(step)
                self._launched.clear()
        self.code.finish(self._values(output.args[0]))

    def _bind(self, node: fx.Node) -> Variable:
        return self._variables.setdefault(node, Variable(len(self._variables)))

    def _value(self, node: fx.Node) -> Any:
        if node in self._support.programs:
            return self._support.programs[node].code
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self._module)
        if node not in self._variables:
            assert self._support.roles[node] in _ON_DEMAND, f"{node} is needed too early"
            self._call(node)
        return self._variables[node]

    def _values(self, nodes: Any) -> Any:
        return fx.node.map_arg(nodes, self._value)

    def _call(self, node: fx.Node) -> None:
        if collapsed := _collapse_views(node, self._support):
            function, args, kwargs = collapsed[1], self._values(collapsed[:1]), {}
        else:
            # A reshape might copy, and a write to it would be lost.
            is_kept = custom_ops.runnable(node.target) is node.target or is_written(node)
            function = node.target if is_kept else custom_ops.runnable(node.target)
            args, kwargs = self._values((node.args, node.kwargs))
        is_on_host = self._support.roles[node] is Role.HOST
        call = Call(self._bind(node), function, args, kwargs, *fallbacks.described(node, self._support), is_on_host)
        self.code.add(call, call.fallback and locations.of_node(node))
        for user in node.users:  # so that a tuple does not keep all its items alive
            if user.target is operator.getitem and user in self._stored and len(user.all_input_nodes) == 1:
                self._call(user)

    def _parameter(self, node: fx.Node, device: Any) -> Parameter:
        metadata = self._support.metadata(node)
        if not isinstance(metadata, TensorMetadata):
            return Parameter()
        lengths = tuple(length if isinstance(length, int) else None for length in node.meta["val"].shape)
        return Parameter(metadata.dtype, lengths, metadata.device != device)

    def _region(self, subgraph: _Subgraph) -> None:
        support = self._support
        copies = dict(write.args[:2] for write in subgraph.writes)  # each written input, with its new value
        # The values whose users can read the input that they are written to, each with that input.
        aliased = {write: write.args[0] for write in subgraph.writes}
        for dest, value in copies.items():
            is_returned = any(user.op == "output" for user in alias_users(value))
            is_computed_here = value in subgraph.steps and support.roles[value] is Role.KERNEL
            if is_computed_here and (self._is_inference or not is_returned):
                aliased[value] = dest
        made = (node for node in subgraph.steps if support.roles[node] is Role.KERNEL and node not in self._variables)
        outputs = [node for node in made if node in self._stored and node not in aliased]
        has_checks = any(support.lowerings[node].has_checks for node in subgraph.steps if node in support.lowerings)
        inputs_under: dict[fx.Node, fx.Node] = {}  # the input that each write into a view changes
        for node in (node for node in subgraph.steps if node.target is custom_ops.WRITE):
            inputs_under[node] = inputs_under.get(node.args[0], node.args[0])
        new_values = {dest: node for node, dest in inputs_under.items()} | copies
        if not (outputs or new_values or has_checks):
            return
        refs = {node: Ref(position) for position, node in enumerate((*subgraph.inputs, *subgraph.steps))}
        steps = []
        for node in subgraph.steps:
            op = support.lowerings[node].op if node in support.lowerings else None
            steps.append(OpCall(node.target, op, *mapped(refs.__getitem__, (node.args, node.kwargs), fx.Node)))
        parameters = [self._parameter(node, subgraph.device) for node in subgraph.inputs]
        spec = RegionSpec(
            subgraph.device,
            parameters,
            steps,
            [(refs[node], support.metadata(node).order) for node in outputs],
            [(refs[dest], refs[new]) for dest, new in new_values.items()],
            self._settings,
        )
        args, examples = self._values(subgraph.inputs), list(map(support.metadata, subgraph.inputs))
        call = RegionCall(list(map(self._bind, outputs)), spec, args, examples, self._settled(subgraph))
        plan = self.code.add_region(call, list(map(locations.of_node, (*subgraph.steps, *subgraph.writes))))
        if plan is None:
            self._launched.clear()
        elif plan.kernels:
            self._launched.add(subgraph.device)
        for node, dest in (inputs_under | aliased).items():
            self._variables[node] = self._variables[dest]

    def _settled(self, subgraph: _Subgraph) -> Settled:
        """The first of a run of our kernels waits for all earlier work. The others write only what the graph says."""
        if subgraph.device not in self._launched or not device_of(subgraph.device).target.has_pdl:
            return None
        tensors = (x for x in subgraph.inputs if self._support.device(x) == subgraph.device)
        return frozenset(position for position, x in enumerate(tensors) if x in self._unwritten)
