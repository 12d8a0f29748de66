"""Compiles an ATen graph to straight-line Python that calls our regions and PyTorch's ops."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from fusewright.api.specializations import Settings
from fusewright.fusion.ordering import reached
from fusewright.ir.errors import FusewrightError
from fusewright.plan import Plan
from fusewright.runtime.adapters.torch import StandIn
from fusewright.runtime.executable import Settled
from fusewright.system.frames import with_room_for_calls
from fusewright.torch import custom_ops
from fusewright.torch.aliasing import alias_users, base_of, is_view, is_written, mutates
from fusewright.torch.metadata import TensorMetadata, device_of, leaves, mapped
from fusewright.torch.partition import bodies, passes
from fusewright.torch.partition.cast_batching import batch_casts
from fusewright.torch.partition.decode import copy_write_indices
from fusewright.torch.partition.operator_support import OperatorSupport, Role
from fusewright.torch.partition.reinplacing import leave_writes_to_pytorch, reinplace
from fusewright.torch.partition.segments import group_nodes, has_no_tensor_inputs
from fusewright.torch.partition.symbolic_sizes import sizes_from_inputs
from fusewright.torch.report import FATAL_ERRORS, Fallback, log
from fusewright.torch.runtime.region import OpCall, Parameter, Ref, Region, RegionSpec

aten = torch.ops.aten
#: Runs a compiled graph on a list of its inputs.
Run: TypeAlias = Callable[[list[Any]], Any]
#: The host runs nodes with these roles when their results are first needed.
_ON_DEMAND = (Role.INLINE, Role.HOST)
#: The names of the variables in the host code.
_VARIABLE = re.compile(r"v\d+")
_reinterpret = torch._C._dynamo.guards._reinterpret_tensor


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


def _collapse_views(node: fx.Node, support: OperatorSupport) -> tuple[fx.Node, Callable[[Any], Any]] | None:
    """Collapses a chain of views into one host call, which skips the dispatcher.

    Returns the node at the start of the chain, and a function that makes the view from it. None if that is not safe.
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
    shape, strides = old.shape, old.stride()
    layout = tuple(new.shape), new.stride(), new.storage_offset() - old.storage_offset()
    if old.untyped_storage()._cdata != new.untyped_storage()._cdata or layout[2] < 0:
        return None
    steps = [(custom_ops.fastest_callable(x.target), x.args[1:], dict(x.kwargs)) for x in chain]

    def view(x: Any) -> Any:
        if x.stride() == strides and x.shape == shape:
            return _reinterpret(x, *layout)
        for function, args, kwargs in steps:
            x = function(x, *args, **kwargs)
        return x

    return base, view


def _name(target: Any) -> str:
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))


class Program:
    """A compiled graph. `run` takes a list of the inputs and empties it, so that each is freed at its last use.

    The module has the graph's constants. With `is_inference`, nothing is saved for a backward pass, so a written input
    can stand for its new value. `dtypes` has the real dtypes of a backward graph's saved inputs, by name; they come
    from the `dtypes` attribute of the forward program. Constants reach the source through its scope, so that it
    contains no text of the user's.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        graph: fx.Graph,
        is_inference: bool,
        dtypes: Mapping[str, Any],
        settings: Settings,
        library_calls: bool,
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
        if library_calls:
            batch_casts(graph, support)
        results = (node for node in graph.output_node().all_input_nodes if node in support.validated)
        self.dtypes = {node.name: support.metadata(node).dtype for node in results}
        #: The plans and the fallbacks, in running order.
        self.parts: list[Plan | Fallback] = []
        self._module, self._support, self._is_inference, self._settings = module, support, is_inference, settings
        self._scope: dict[str, Any] = {}
        self._building: set[Plan] = set()
        self._lines: list[str] = []
        self._names: dict[fx.Node, str] = {}
        #: The devices on which one of our kernels has been launched since PyTorch last ran an op.
        self._launched: set[Any] = set()
        self._write(graph)
        self.run: Run = self._compiled()

    def _write(self, graph: fx.Graph) -> None:
        support = self._support
        given = [self._bind(node) for node in graph.find_nodes(op="placeholder")]
        self._lines.append(f"[{', '.join(given)}] = args; args.clear()")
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
        self._lines.append(f"return {self._text(output.args[0])}")

    def _bind(self, node: fx.Node) -> str:
        return self._names.setdefault(node, f"v{len(self._names)}")

    def _constant(self, value: Any) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _text(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            if value in self._support.programs:
                self.parts += self._support.programs[value].parts
                return self._constant(self._support.programs[value].run)
            if value.op == "get_attr":
                return self._constant(operator.attrgetter(value.target)(self._module))
            if value not in self._names:
                assert self._support.roles[value] in _ON_DEMAND, f"{value} is needed too early"
                self._call(value)
            return self._names[value]
        if not leaves(value, fx.Node):
            return repr(value) if value is None or type(value) in (bool, int) else self._constant(value)
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self._constant(k)}: {self._text(v)}' for k, v in value.items())}}}"
        items = "".join(f"{self._text(item)}, " for item in value)
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"

    def _call(self, node: fx.Node) -> None:
        if collapsed := _collapse_views(node, self._support):
            function, args = collapsed[1], [self._text(collapsed[0])]
        else:
            function = custom_ops.fastest_callable(node.target)
            if custom_ops.runnable(node.target) is not node.target and is_written(node):
                function = node.target  # a reshape might copy, and the write would be lost
            args = [self._text(arg) for arg in node.args]
            args += [f"**{self._text(dict(node.kwargs))}"] if node.kwargs else []
        self._lines.append(f"{self._bind(node)} = {self._constant(function)}({', '.join(args)})")
        if node in self._support.reasons:
            self.parts.append(Fallback(_name(node.target), self._support.reasons[node]))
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
        made = (node for node in subgraph.steps if support.roles[node] is Role.KERNEL and node not in self._names)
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
        pairs = zip(subgraph.inputs, parameters, strict=True)
        args = [self._text(x) + (".item()" if p.from_host else "") for x, p in pairs]
        count = sum(bool(p.dtype) and not p.from_host for p in parameters)
        tensors, numbers = ("".join(f"{arg}, " for arg in part) for part in (args[:count], args[count:]))
        call = f"{self._constant(self._planned(Region.of(spec), subgraph))}(({tensors}), ({numbers}))"
        names = list(map(self._bind, outputs))
        self._lines.append(f"[{', '.join(names)}] = {call}[:{len(names)}]")
        for node, dest in (inputs_under | aliased).items():
            self._names[node] = self._names[dest]

    def _settled(self, subgraph: _Subgraph) -> Settled:
        """The first of a run of our kernels waits for all earlier work. The others write only what the graph says."""
        if subgraph.device not in self._launched or not device_of(subgraph.device).target.has_pdl:
            return None
        tensors = (x for x in subgraph.inputs if self._support.device(x) == subgraph.device)
        return frozenset(position for position, x in enumerate(tensors) if x in self._unwritten)

    def _planned(self, region: Region, subgraph: _Subgraph) -> Callable[..., Any]:
        """Plans the region for the first call, and starts to build its kernels in the background."""
        examples = [self._support.metadata(node) for node in subgraph.inputs]
        for position, (metadata, parameter) in enumerate(zip(examples, region.spec.parameters, strict=True)):
            if parameter.from_host:
                examples[position] = 1.0 if metadata.dtype.is_floating_point else 1
            elif parameter.dtype is not None:
                examples[position] = StandIn(position, *metadata)
        try:
            plan = region.plan(*examples, *region.dummy_args)
        except FATAL_ERRORS:
            raise
        except FusewrightError as refusal:
            work = (node for node in subgraph.steps if node in self._support.lowerings)
            self.parts += (Fallback(_name(node.target), f"planning failed: {refusal}") for node in work)
            self._launched.clear()
            return lambda tensors, numbers: region.run_eagerly(*tensors, *numbers)
        self.parts.append(plan)
        device = device_of(subgraph.device)
        if plan not in self._building and (device.gpu is not None or device.backend.has_compiler()):
            self._building.add(plan)
            for kernel in plan.kernels:
                log.debug("kernel %s:\n%s", kernel.name, kernel.source)
            plan._begin(device)
        call = region.call_site(self._settled(subgraph))
        if plan.kernels:
            self._launched.add(subgraph.device)
        return call

    def _compiled(self) -> Any:
        """The lines as a function, which deletes each value after its last use."""
        body, needed_later = [], set[str]()
        for line in reversed(self._lines):
            dead = [name for name in dict.fromkeys(_VARIABLE.findall(line)) if name not in needed_later]
            needed_later.update(dead)
            body.append(f"{line}; del {', '.join(dead)}" if dead and not line.startswith("return") else line)
        source = "\n    ".join(["def run(args):", *reversed(body)])
        log.debug("host code:\n%s", source)
        exec(compile(source, "<fusewright graph>", "exec"), self._scope)
        return with_room_for_calls(self._scope["run"], len(body))
