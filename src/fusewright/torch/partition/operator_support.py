"""Decides for each node of an ATen graph whether our kernels run it, and otherwise records why PyTorch does."""

import contextlib
import enum
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.graph import depends_on_order, viewed
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Check, Node, Reduce, Scatter
from fusewright.ir.scan import Scan
from fusewright.ir.scatter import SegmentReduce, is_sparse
from fusewright.runtime.memory import HOST, Layout
from fusewright.torch import custom_ops
from fusewright.torch.aliasing import alias_users, aliases, base_of, is_view, mutates, shares_memory
from fusewright.torch.eager_validation import real_execution, validate_op
from fusewright.torch.fx_utils import packet
from fusewright.torch.lowering import registry
from fusewright.torch.lowering.creation import ALLOCATIONS
from fusewright.torch.lowering.registry import Op, Unsupported
from fusewright.torch.metadata import (
    SYMBOLIC,
    TensorMetadata,
    hint_or_estimate,
    leaves,
    mapped,
    metadata_of,
    packed_strides,
)
from fusewright.torch.partition import bodies, recomputed, unbacked
from fusewright.torch.partition.fusibility import Fusibility, result_dtypes
from fusewright.torch.partition.matmul_ops import uses_template

aten = torch.ops.aten
#: Beside views, the ops that take the dtypes which have no arithmetic.
_TAKE_CODES = (aten._to_copy, aten.clone, aten.index, aten.embedding)
#: The results of these ops depend on a tensor's strides, and not only on its elements.
NEEDS_STRIDES = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias, aten.sym_stride)
SIZE_QUERIES = (aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset)
#: These check what tracing assumed of a size or a number that depends on values.
RUNTIME_ASSERTIONS = (aten._assert_scalar, aten.sym_constrain_range, aten.sym_constrain_range_for_size)


class Role(enum.Enum):
    """How a node runs."""

    INPUT = enum.auto()  # an input or a constant
    KERNEL = enum.auto()
    WRITE = enum.auto()  # a copy into an input, or into a view of one
    INLINE = enum.auto()  # a view or an allocation: inlined into our kernels, and made by the host for other users
    HOST = enum.auto()  # Python on numbers and tuples, which runs when it is first needed
    FALLBACK = enum.auto()  # run by PyTorch, in the graph's order


class _Supported(NamedTuple):
    """What lowering and eager validation found out about a supported op."""

    op: Op
    results: list[TensorMetadata | None]
    has_checks: bool  # whether it raises an error for some values
    has_large_table: bool  # whether its table for resolving duplicate indices is larger than what it writes
    has_float_sum: bool  # whether it has a reduction whose result depends on the order of its terms


class OperatorSupport:
    """The role of each node of a graph. `dtypes` overrides the traced dtypes of some inputs, by name.

    An op is ours if it lowers to the traced shapes, and eager accepts it on small tensors. That run also gives the
    dtypes and strides of its results. `compile_body` is needed for a graph that `bodies.call_bodies` has rewritten.
    """

    def __init__(
        self,
        graph: fx.Graph,
        dtypes: Mapping[str, Any],
        library_calls: bool | None,
        batch_invariant: bool = False,
        compile_body: bodies.Compiler | None = None,
    ) -> None:
        self._library_calls, self._batch_invariant = library_calls, batch_invariant
        self.fusibility = Fusibility(self.metadata)
        self.roles: dict[fx.Node, Role] = {}
        self.reasons: dict[fx.Node, str] = {}  # for the fallbacks that launch a kernel
        self.lowerings: dict[fx.Node, _Supported] = {}
        self.validated: set[fx.Node] = set()  # the nodes whose metadata is known to be eager's
        self._metadata: dict[fx.Node, Any] = {}  # eager's where known, which may differ from the traced
        self._cache: dict[str, _Supported | Unsupported] = {}
        #: The program for each node that stands for the body of a higher-order op.
        self.programs: dict[fx.Node, bodies.Compiled] = {}
        compiled = compile_body and bodies.Programs(compile_body, self.programs)
        for node in graph.nodes:
            if node.op == "placeholder" and node.name in dtypes:
                self._set_dtype(node, dtypes[node.name])
            if compiled and bodies.is_call(node):
                self.roles[node], results = Role.FALLBACK, compiled.compile(node, self._dtype)
                for item in node.users:
                    self._set_dtype(item, results[item.args[1]])
                continue
            try:
                self.roles[node] = self._role(node)
            except Unsupported as refusal:
                self.roles[node] = Role.FALLBACK
                if not _is_free(node):
                    self.reasons[node] = str(refusal)

    def metadata(self, node: fx.Node) -> Any:
        """The node's TensorMetadata or number, or a list of those if it has several results."""
        if node not in self._metadata:
            if "val" not in node.meta:
                raise Unsupported("tracing recorded no metadata for one of its operands.")
            self._metadata[node] = mapped(
                metadata_of, mapped(hint_or_estimate, node.meta["val"], SYMBOLIC), torch.Tensor
            )
        return self._metadata[node]

    def _dtype(self, operand: Any) -> Any:
        """None for a number, and for a tensor that our kernels cannot take."""
        with contextlib.suppress(Unsupported):
            return getattr(mapped(self.metadata, operand, fx.Node), "dtype", None)
        return None

    def _set_dtype(self, node: fx.Node, dtype: Any) -> None:
        """Records a tensor's real dtype, which another program has found."""
        if dtype and self._dtype(node):
            self._metadata[node] = self.metadata(node)._replace(dtype=dtype)
            self.validated.add(node)

    def device(self, node: fx.Node) -> Any:
        return next((metadata.device for metadata in leaves(self.metadata(node), TensorMetadata)), None)

    def make_row_major(self, node: fx.Node) -> None:
        """Changes the layout in which our kernels store a result. Only they may read it."""
        old = self.metadata(node)
        self._metadata[node] = old._replace(strides=packed_strides(old.shape, tuple(range(len(old.shape)))))

    def add_copy(self, copy: fx.Node, original: fx.Node) -> None:
        """Records a new node that is the same as one of our kernels' nodes."""
        self.roles[copy], self.lowerings[copy] = self.roles[original], self.lowerings[original]
        self._metadata[copy] = self.metadata(original)

    def _role(self, node: fx.Node) -> Role:
        if node.op != "call_function":
            return Role.INPUT
        if node.target is operator.getitem:
            whole, position = node.args
            if whole in self.validated:
                self.validated.add(node)
                self._metadata[node] = self._metadata[whole][position]
            return self.roles[whole] if whole in self.lowerings else Role.HOST
        if _is_arithmetic(node):
            return Role.HOST
        if node.target is aten.copy_.default and self._can_write(node):
            return Role.WRITE
        if node.target is custom_ops.WRITE:
            if not self._can_write_view(*node.args):
                raise Unsupported("it writes through a view that our kernels do not support.")
            return Role.WRITE
        if unbacked.defines_symbol(node):
            raise Unsupported("it makes a size or a number from a tensor's values.")
        if registry.find(node.target) is None:
            raise Unsupported(_why_no_lowering(node))
        if not is_view(node) and packet(node) not in _TAKE_CODES and (code := self._code_dtype(node)):
            raise Unsupported(f"fusewright has no arithmetic on {code}.")
        if node.target is aten.view.dtype and any(map(mutates, alias_users(base_of(node)))):
            raise Unsupported("it views a tensor that is written as another dtype.")
        may_call, is_asked_for = self._library_calls is not False, bool(self._library_calls)
        if may_call and (reason := recomputed.why_library(node, self.fusibility, is_asked_for)):
            raise Unsupported(reason)
        is_inline = is_view(node) or packet(node).__name__ in ALLOCATIONS
        supported = self._supported(node, is_inline)
        if unbacked.is_involved(node):
            unbacked.require_any_value(node, supported.op, self.fusibility)
        is_dense = all(x.is_dense for x in leaves(supported.results, TensorMetadata))
        if not is_inline and not is_dense and _strides_are_visible(node):
            raise Unsupported("its result is not dense in memory, and its users depend on its strides.")
        self.validated.add(node)
        self._metadata[node] = supported.results if isinstance(node.meta["val"], list | tuple) else supported.results[0]
        if not is_inline and _was_in_place(node):
            old, new = self.metadata(node.args[0]), self._metadata[node]
            if old.shape == new.shape:
                self._metadata[node] = new._replace(strides=packed_strides(new.shape, old.order))
        is_recomputed = not is_inline and recomputed.is_recomputed(node)
        self.lowerings[node] = self._in_both_passes(node, supported) if is_recomputed else supported
        return Role.INLINE if is_inline else Role.KERNEL

    def _code_dtype(self, node: fx.Node) -> str | None:
        """A dtype such as float8_e8m0fnu, if an operand or a result has one."""
        tensors = leaves([self.metadata(x) for x in (node, *node.all_input_nodes)], TensorMetadata)
        return next((name for x in tensors if (name := dt.dtype_name(x.dtype)) in dt.CODES), None)

    def _supported(self, node: fx.Node, is_inline: bool) -> _Supported:
        args, kwargs = (mapped(self.metadata, part, fx.Node) for part in (node.args, node.kwargs))
        traced = self.metadata(node)
        if isinstance(traced, list):
            used = {user.args[1] for user in node.users}
            traced = [metadata if position in used or is_inline else None for position, metadata in enumerate(traced)]
        else:
            traced = [traced]
        key = repr((node.target, args, kwargs, traced))
        if key not in self._cache:
            try:
                self._cache[key] = _lower_and_validate(node.target, args, kwargs, traced, is_inline, self.fusibility)
            except Unsupported as refusal:
                self._cache[key] = refusal
        supported = self._cache[key]
        if isinstance(supported, Unsupported):
            if unbacked.is_involved(node):
                raise Unsupported(f"a size depends on a tensor's values, and for our guess of it, {supported}")
            raise supported
        return supported

    def _in_both_passes(self, node: fx.Node, supported: _Supported) -> _Supported:
        """For a recomputed node. Raises Unsupported unless our kernels give it the same bits in both passes."""
        has_unknown_order = uses_template(node) and unbacked.is_involved(node)
        may_vary = not self._batch_invariant and (
            has_unknown_order or recomputed.has_varying_order(node, self.metadata)
        )
        if supported.has_float_sum or may_vary:
            raise Unsupported("the backward pass recomputes it, and our two kernels might sum in different orders.")
        if not all(x.is_dense for x in leaves(supported.results, TensorMetadata)):
            raise Unsupported("the backward pass recomputes it, and its result is not dense in memory.")
        return supported._replace(op=supported.op._replace(is_recomputed=True))

    def _can_store(self, value: fx.Node, view: fx.Node, base: fx.Node) -> bool:
        """Whether the value fits a view of an input, and all our readers of that input are on its device."""
        old, new = self.metadata(view), self.metadata(value)
        is_alike = (old.dtype, old.shape, old.device) == (new.dtype, new.shape, new.device)
        return is_alike and all(self.device(user) == old.device for user in alias_users(base) if user in self.lowerings)

    def _can_write_view(self, base: fx.Node, view: fx.Node, value: fx.Node) -> bool:
        """Whether a kernel can write through the view, with the input as its only tensor in that memory."""
        layouts = (Layout(dt.uint8, x.shape, x.strides, HOST, 1) for x in map(self.metadata, (view, base)))
        return (
            self._can_store(value, view, base)
            and not any(layout.overlaps_itself for layout in layouts)
            and all(self.roles.get(alias) is Role.INLINE for alias in aliases(base) if alias is not base)
        )

    def _can_write(self, copy: fx.Node) -> bool:
        """Whether a kernel can do this copy into an input, after all the readers of the old value."""
        dest, value = copy.args[:2]
        old, others = self.metadata(dest), [user for user in alias_users(dest) if user is not copy]
        return (
            self._can_store(value, dest, dest)
            and dest.op == "placeholder"
            and all(stride or length < 2 for length, stride in zip(old.shape, old.strides, strict=True))
            and all((user.op == "output" or user < copy) and not mutates(user) for user in others)
        )


def _was_in_place(node: fx.Node) -> bool:
    """Whether AOTAutograd made the node from an in-place op, whose result had the layout of its first argument."""
    _, source = (node.meta.get("source_fn_stack") or [(None, None)])[-1]
    name = str(getattr(source, "__name__", source)).partition(".")[0]
    return name == f"{packet(node).__name__}_" and isinstance(node.meta["val"], torch.Tensor)


def _is_triton(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name().startswith("triton_kernel")


def _strides_are_visible(node: fx.Node) -> bool:
    """Whether the caller or an op can observe the node's strides, directly or in a result that inherits them."""
    waiting, seen = [node], set()
    while waiting:
        for user in (user for user in alias_users(waiting.pop()) if user not in seen):
            if user.op == "output" or packet(user) in NEEDS_STRIDES or _is_triton(user):
                return True
            seen.add(user)
            with contextlib.suppress(Unsupported):
                results = map(metadata_of, leaves(user.meta.get("val"), torch.Tensor))
                if not is_view(user) and not mutates(user) and not all(x.is_dense for x in results):
                    waiting.append(user)
    return False


def _has_large_table(primitives: Sequence[Node]) -> bool:
    def size(node: Node) -> int:
        return ix.evaluate(ix.product(node.shape), {}) * node.dtype.itemsize

    scatters = [node for node in primitives if isinstance(node, Scatter)]
    if scatters and not isinstance(viewed(primitives[-1]), Scatter):  # it counts every target's values, as for a mean
        return all(is_sparse(node, Guards()) for node in scatters)
    written = sum(size(node.args[1]) for node in scatters if node.mode == "set")
    return any(size(node) > written for node in scatters if node.mode == "max")


def _lower_and_validate(
    target: Any, args: Any, kwargs: Any, traced: list[TensorMetadata | None], is_inline: bool, fusibility: Fusibility
) -> _Supported:
    # Lowering comes first, because an index out of range in eager's kernel would leave the GPU unusable.
    op, nodes = fusibility.lower(target, args, kwargs, traced)
    if shares_memory(target):
        results = _view_metadata(target, args, traced)
    elif is_inline or target.namespace != "aten":  # an allocation or an op of our own needs no validation
        results = traced
    else:
        results = validate_op(target, args, kwargs, traced)
        if target is aten._embedding_bag.default:  # eager skips some of what its backward op can do without
            results[1:] = traced[1:]
    if [x and x.shape for x in results] != [x and x.shape for x in traced]:
        raise Unsupported("eager gives another shape than tracing did.")
    has_checks = any(isinstance(node, Check) for node in nodes)
    has_float_sum = any(isinstance(node, Reduce | Scatter | SegmentReduce) and depends_on_order(node) for node in nodes)
    has_float_sum |= any(isinstance(node, Scan) and node.spec.rounds for node in nodes)
    op = op._replace(dtypes=result_dtypes(results))
    return _Supported(op, results, has_checks, _has_large_table(nodes), has_float_sum)


def _view_metadata(target: Any, args: Any, traced: list[TensorMetadata | None]) -> list[TensorMetadata | None]:
    """A view's metadata, derived from the strides that eager gives its base."""
    base, *rest = args
    with real_execution(), contextlib.suppress(RuntimeError):
        memory = base.view_of(torch.empty(0, dtype=base.dtype, device="meta"))
        views = leaves(custom_ops.runnable(target)(memory, *rest), torch.Tensor)
        return [TensorMetadata.of(x)._replace(device=base.device) for x in views]
    return traced if target is aten.view.dtype else [x and x._replace(dtype=base.dtype) for x in traced]


def _is_arithmetic(node: fx.Node) -> bool:
    values = (x.meta.get("val") for x in (node, *node.all_input_nodes))
    are_numbers = all(isinstance(value, (*SYMBOLIC, int, float)) for value in values)
    return are_numbers and not isinstance(node.target, torch._ops.OperatorBase)


def _is_free(node: fx.Node) -> bool:
    """Whether the node does too little work to be listed as a fallback."""
    asserts = packet(node) in (*RUNTIME_ASSERTIONS, aten._assert_tensor_metadata)
    allocates = getattr(packet(node), "__name__", "") in ALLOCATIONS
    return packet(node) in SIZE_QUERIES or asserts or allocates or is_view(node) or node.target is custom_ops.draw_seeds


def _why_no_lowering(node: fx.Node) -> str:
    namespace = getattr(node.target, "namespace", "")
    if custom_ops.REASON in node.meta:
        return str(node.meta[custom_ops.REASON])
    if _is_triton(node):
        return "it is a Triton kernel."
    if namespace == custom_ops.NAMESPACE:
        return "it is a fw.jit function, which runs kernels of its own."
    if "c10d" in namespace or namespace == "_dtensor":
        return "it is a collective."
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "attention" not in node.name:
        return "it draws PyTorch's own random numbers."
    if isinstance(node.target, torch._ops.OpOverload) and namespace not in ("aten", "prims"):
        return "it is a custom op."
    return "fusewright has no kernel for it."
