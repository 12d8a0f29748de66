"""Translates a description to the graph IR. Every size is a symbol, so that one translation serves many graphs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusewright.api.tracing import packed_strides
from fusewright.cudnn import storage, strides
from fusewright.cudnn.checks import data_type_of, require_bounded
from fusewright.cudnn.description import Description, Link, Operation, Ref, Scores, TensorAttributes
from fusewright.cudnn.enums import data_type, tensor_reordering
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.formats import BITS, FORMATS, Format, converted
from fusewright.cudnn.packing import Packing, RaggedInput
from fusewright.cudnn.registry import KINDS
from fusewright.cudnn.storage import Blocks
from fusewright.cudnn.strides import Form, listed
from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.errors import DTypeError, FusewrightError
from fusewright.ir.graph import Graph
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Input, Node, Scalar
from fusewright.ops import casts, views
from fusewright.ops.array import Array
from fusewright.ops.creation import iota
from fusewright.ops.trace import Trace
from fusewright.plan.cache import PlanCache
from fusewright.runtime.launcher import Symbols, matcher
from fusewright.runtime.memory import HOST, Layout

#: With one of these in its graph, cuDNN packs a BOOLEAN tensor into bits.
_NORMS = {f"{name}norm{way}" for name in ("layer", "adalayer", "rms", "instance", "batch") for way in ("", "_backward")}


class Slot(NamedTuple):
    """A tensor that the pack must hold, described as a plain strided array."""

    tensor: int
    dtype: dt.DType
    form: Form


@dataclass(eq=False)
class Translation:
    """A description in the graph IR. It serves every graph of that structure whose sizes pass the guards."""

    guards: Guards
    graph: Graph = field(init=False)
    in_memory: list[Slot] = field(default_factory=list)  # the graph's inputs; its outputs are among them
    by_value: list[Slot] = field(default_factory=list)  # its run-time numbers
    forms: dict[int, Form] = field(default_factory=dict)  # of the nodes' outputs, as their users see them
    types: dict[int, data_type] = field(default_factory=dict)
    matmul_dtypes: set[dt.DType] = field(default_factory=set)  # of the operands of its matmuls and convolutions
    plans: PlanCache = field(default_factory=PlanCache)

    @functools.cached_property
    def match(self) -> Callable[[Symbols], Symbols | None]:
        """A function that adds the derived symbols to a graph's own, or returns None if a guard fails."""
        return matcher(self.guards)


class Output(NamedTuple):
    """An output with its default strides, which the user's override. A formula's bare array is row-major."""

    value: Array
    stride: tuple[Index, ...] | None
    blocks: Blocks | None = None  # if it holds the scales of blocks
    packed: tuple[Packing, Array] | None = None  # the same values with no padding, from which a ragged tensor is stored
    lengths: Array | None = None  # of its sequences, beyond which a ragged tensor is not written


class Scoring(NamedTuple):
    """While a function of the scores is traced, each tensor stands for its element at one score."""

    places: Sequence[Array]
    pick: Callable[[str, Array], Array]
    known: dict[int, Array]


def channels_last(x: Array) -> Output:
    return Output(x, strides.channels_last(x.extents).stride)


@contextlib.contextmanager
def _errors_naming(what: object) -> Iterator[None]:
    try:
        yield
    except (cudnnGraphNotSupportedError, DTypeError) as error:
        raise cudnnGraphNotSupportedError(f"{what}: {error}") from None
    except FusewrightError as error:
        raise GraphError(f"{what}: {error}") from None


class Call(Trace):
    """A translation in progress. Each node's formula is called with it, and sees the graph through it."""

    operation: Operation  # the node that is being translated
    scoring: Scoring | None = None

    def __init__(self, description: Description, tf32: bool) -> None:
        super().__init__()
        self.description, self.tf32 = description, tf32
        self.guards.hints |= description.symbols()
        self.translation = Translation(self.guards)
        self.values: dict[int, Array] = {}
        self.forms: dict[int, Form] = {}  # these count values, not vectors
        self.buffers: list[Buffer] = []
        self.results: list[tuple[int, Form, Output]] = []
        self.ragged_inputs: dict[Node, RaggedInput] = {}  # by their padded values
        self.tables: list[Node] = []  # these get memory, if an output needs them
        self.producers = {tensor: op for op in description.nodes for tensor in op.outputs if tensor is not None}
        self.has_norm = any(op.kind in _NORMS for op in description.nodes)
        # The tensors that score functions are called with. `add` extends it with all that is computed from them.
        arguments = (x for op in description.nodes for x in op.arguments.values())
        self.score_tensors = {x.given.index for x in arguments if isinstance(x, Scores)}

    def attrs(self, tensor: int) -> TensorAttributes:
        """A tensor's attributes. The sizes in them are only hints."""
        return self.description.tensors[tensor]

    @property
    def dtype(self) -> dt.DType:
        """The node's compute type."""
        given = self.operation.computes_in(self.description.defaults)
        if given is data_type.NOT_SET:
            raise GraphError("it has no compute type. Give it or pygraph a compute_data_type.")
        assert isinstance(given, data_type)
        return FORMATS[given].dtype

    def _data_type(self, tensor: int) -> data_type:
        found = self.translation.types.get(tensor) or data_type_of(self.description, tensor)
        if found is data_type.NOT_SET and (producer := self.producers.get(tensor)) and KINDS[producer.kind].is_view:
            found = self._data_type(producer.arguments["input"].index)
        assert isinstance(found, data_type)
        self.translation.types[tensor] = found
        return found

    def format(self, tensor: int) -> Format:
        if (found := self._data_type(tensor)) is data_type.NOT_SET:
            default = "intermediate" if self.attrs(tensor).is_virtual else "io"
            raise GraphError(f"{self.attrs(tensor)} has no data type. Set one, or give pygraph an {default}_data_type.")
        return FORMATS[found]

    def vectors(self, tensor: int, dim: Sequence[Index] | None = None) -> tuple[int, int] | None:
        """The axis along which the tensor's elements are vectors, and their length. They must suit `dim`."""
        attrs, usual = self.attrs(tensor), FORMATS.get(self._data_type(tensor), BITS).vector
        count = attrs.vector_count if attrs.vector_count != 1 else usual
        if count == 1:
            return None
        axis = 1 if attrs.vector_dimension < 0 else attrs.vector_dimension
        if dim is not None and (axis >= len(dim) or count < 1):
            raise GraphError(f"{attrs} has vectors of {count} along axis {axis}, of {len(dim)}.")
        return axis, count

    def declared(self, tensor: int) -> tuple[tuple[Index, ...] | None, tuple[Index, ...] | None]:
        """The dim and the stride that the user has set."""

        def length(axis: int, hint: int) -> Index:
            symbol = ix.symbol(f"n{tensor}_{axis}")
            self.guards.decide(host.equal(symbol, hint) if hint <= 1 else host.greater_equal(symbol, 2), True)
            return hint if hint <= 1 else self.guards.resolve(symbol)

        attrs = self.attrs(tensor)
        dim = None if attrs.dim is None else tuple(length(*item) for item in enumerate(attrs.dim))
        if dim is not None and (vectors := self.vectors(tensor, dim)):
            dim = views.with_item(dim, vectors[0], dim[vectors[0]] * vectors[1])
        stride = tuple(ix.symbol(f"s{tensor}_{axis}") for axis in range(len(attrs.stride or ())))
        return dim, None if attrs.stride is None else stride

    def form(self, tensor: int) -> Form:
        if tensor not in self.forms:  # a link's tensor has no form until it is read
            self.read(tensor)
        dim, stride = self.forms[tensor]
        return Form(tuple(map(self.guards.resolve, dim)), stride)

    def uses_tf32(self, dtype: dt.DType) -> bool:
        """Whether a matmul may round operands of this dtype to TF32. It also records that the graph has a matmul."""
        self.translation.matmul_dtypes.add(dtype)
        return self.tf32 and dtype is dt.float32

    def output(self, position: int = 0) -> int:
        tensor = self.operation.outputs[position]
        assert tensor is not None
        return tensor

    def output_dim(self) -> tuple[Index, ...]:
        """The dim that the user has set on an output whose dim cannot be inferred."""
        dim, _ = self.declared(self.output())
        if dim is None:
            raise GraphError("its output has no dim, and that cannot be inferred. Give it one with set_dim().")
        return dim

    def operand(self, name: str) -> int:
        given = self.operation.arguments[name]
        return int((given[0] if type(given) is tuple else given).index)

    def wide(self, x: Array) -> Array:
        """Converts to float32, or to float64 if that is the compute type. Norms and softmax compute in it."""
        return converted(x, dt.float64 if self.dtype is dt.float64 else dt.float32)

    def coordinate(self, x: Array, axis: int) -> Array:
        """Each element's coordinate along an axis."""
        rank = len(self.scoring.places) if self.scoring else x.ndim
        if not 0 <= axis < rank:
            raise GraphError(f"axis {axis} is out of range for {rank} dimensions.")
        return self.scoring.places[axis] if self.scoring else iota(x.extents, axis)

    def ordered(self, x: Array, model: str) -> Output:
        """A dense output whose axes are in the same memory order as the operand `model`'s."""
        return Output(x, strides.ordered_like(x.extents, self.form(self.operand(model))).stride)

    def like(self, x: Array, model: str | int) -> Output:
        """An output with the operand `model`'s strides, gaps included, if they fit. Otherwise it is as `ordered`."""
        form = self.form(self.operand(model) if isinstance(model, str) else model)
        fits = views.same_extents(x.extents, form.dim) and form.is_writable
        return Output(x, form.stride if fits else strides.ordered_like(x.extents, form).stride)

    def _in_vectors(self, tensor: int, dim: tuple[Index, ...]) -> tuple[Index, ...]:
        if not (vectors := self.vectors(tensor, dim)):
            return dim
        axis, count = vectors
        if not self.guards.equal(dim[axis], self.guards.quotient(dim[axis], count) * count):
            raise GraphError(f"{self.attrs(tensor)} has dim {listed(dim)}, which vectors of {count} do not fill.")
        return views.with_item(dim, axis, self.guards.resolve(dim[axis]) // count)

    def _record_form(self, tensor: int, dim: tuple[Index, ...], stride: tuple[Index, ...]) -> Form:
        """Records a tensor's form. Returns the form that the user sees, which counts vectors."""
        seen = Form(self._in_vectors(tensor, dim), stride)
        self.forms[tensor] = strides.ordered_like(dim, seen) if self.vectors(tensor) else seen
        return seen

    def _memory(
        self, tensor: int, form: Form, blocks: Blocks | None, is_output: bool = False
    ) -> tuple[storage.Storage, Array]:
        """Adds an input to the graph for the tensor's memory. Returns the tensor's storage and that input."""
        attrs, format, vectors = self.attrs(tensor), self.format(tensor), self.vectors(tensor)
        in_bits = self.has_norm if attrs.in_bits is None else attrs.in_bits
        if self._data_type(tensor) is data_type.BOOLEAN and in_bits and attrs.ragged_offset is None:
            format = BITS
        bits, is_tiled = format.code.bits if format.code else 8, attrs.reordering is not tensor_reordering.NONE
        offsets = None if attrs.ragged_offset is None else self.read(attrs.ragged_offset)
        with _errors_naming(attrs):
            ways = is_tiled, vectors is not None, offsets is not None, bits < 8
            if sum(ways) > 1 or (is_tiled and blocks is None):
                raise cudnnGraphNotSupportedError(
                    "only the scales of blocks can be reordered, and a tensor can be only one of reordered, "
                    "vectorised, ragged and packed into bytes."
                )
            stored = storage.plain(Form(tuple(map(self.guards.resolve, form.dim)), form.stride), format)
            stored = storage.in_vectors(stored, *vectors) if vectors else stored
            stored = storage.in_tiles(stored, blocks) if is_tiled and blocks else stored
            stored = storage.in_bytes(stored, bits) if bits < 8 and 0 not in form.dim else stored
            if offsets is not None:
                tokens = ix.symbol(f"t{tensor}") if attrs.tokens else None
                if is_output and attrs.stride and storage.is_head_major(stored.form):
                    tokens = ix.symbol(f"h{tensor}")
                stored = storage.ragged(stored, offsets, attrs.ragged_offset_multiplier, tokens)
        dim, value = tuple(map(self.guards.resolve, stored.form.dim)), self.guards.value
        hint = Layout(stored.dtype, tuple(map(value, dim)), tuple(map(value, stored.form.stride)), HOST, 1)
        stride = packed_strides(stored.form.stride, hint, dim, self.guards)
        alignment = attrs.alignment_for(stored.dtype.itemsize)
        self.buffers.append(Buffer(f"in{len(self.buffers)}", stored.dtype, dim, stride, alignment))
        self.translation.in_memory.append(Slot(tensor, stored.dtype, stored.form))
        return stored, Array(Input((), dim, stored.dtype, len(self.buffers) - 1))

    def _by_value(self, tensor: int, form: Form) -> Array:
        attrs, format = self.attrs(tensor), self.format(tensor)
        if any(length != 1 for length in form.dim) or format.code or format.vector > 1:
            raise cudnnGraphNotSupportedError(
                f"{attrs} is passed by value, so it must be one number of a plain data type; it has dim {attrs.dim}."
            )
        wide = dt.float64 if format.dtype.kind == "f" else dt.int64
        if attrs.is_constant:
            value = casts.convert(attrs.value, dt.float64 if isinstance(attrs.value, float) else wide)
            return views.reshaped(format.rounded(value), form.dim)
        self.guards.per_call.add(f"v{tensor}")
        self.translation.by_value.append(Slot(tensor, format.dtype, form))
        return views.reshaped(format.rounded(Array(Scalar((), (), wide, f"v{tensor}"))), form.dim)

    def read(self, tensor: int, blocks: Blocks | None = None) -> Array:
        """A tensor's value. With `blocks`, it holds block scales, which may be reordered."""
        attrs = self.attrs(tensor)
        if tensor not in self.values:
            if attrs.is_virtual or tensor in self.producers:
                raise GraphError(
                    f"{attrs} has no value here. It must be real, or come from a node that does not need it."
                )
            dim, stride = self.declared(tensor)
            if dim is None or stride is None:
                raise GraphError(f"{attrs} is an input, so it needs a dim and a stride.")
            form = self._record_form(tensor, dim, stride)
            if attrs.is_pass_by_value:
                self.values[tensor] = self._by_value(tensor, form)
            else:
                stored, memory = self._memory(tensor, form, blocks)
                self.values[tensor] = stored.load(memory)
                if stored.ragged:
                    self.ragged_inputs[self.values[tensor].node] = RaggedInput(stored.ragged, memory)
        self.format(tensor)
        return self.values[tensor].copy()

    def write(self, link: Link, value: Output | Array) -> None:
        """Fills an output that the user has made and passed in."""
        if link.index in self.values or link.index in self.producers:
            raise GraphError(
                f"it writes {self.attrs(link.index)}, which the graph also reads or makes. Give it its own."
            )
        self._finish(link.index, value)

    def rounded(self, tensor: int, value: Array) -> Array:
        """A value in the tensor's format. A virtual tensor may have none, and then no node can read it."""
        has_format = not self.attrs(tensor).is_virtual or self._data_type(tensor) is not data_type.NOT_SET
        return self.format(tensor).rounded(value) if has_format else value

    def _finish(self, tensor: int, result: Output | Array) -> None:
        if not isinstance(result, Output):
            result = Output(result, strides.dense(result.extents).stride)
        value, usual = result.value, result.stride
        attrs, (dim, stride) = self.attrs(tensor), self.declared(tensor)
        self.values[tensor] = value = self.rounded(tensor, value)
        if dim is not None and attrs.reordering is not tensor_reordering.NONE and len(dim) == value.ndim:
            for axis in range(value.ndim)[-2:]:  # it may be declared with its padding
                if self.guards.at_most(value.extents[axis], dim[axis]):
                    value = views.framed(value, axis, 0, dim[axis])
            usual = usual and strides.ordered_like(dim, Form(self.values[tensor].extents, usual)).stride
            self.values[tensor] = value
        fits = dim is None or views.same_extents(dim, value.extents)
        if not fits or len(stride or value.extents) != value.ndim:
            raise GraphError(
                f"{attrs} comes out with dim {listed(value)}, and was given dim {attrs.dim} and stride {attrs.stride}."
            )
        if stride is None and usual is None:
            raise GraphError(f"no operand has the dim of {attrs}, so it needs strides. Give it some with set_stride().")
        if stride is None and usual is not None and self.vectors(tensor):
            usual = strides.ordered_like(self._in_vectors(tensor, value.extents), Form(value.extents, usual)).stride
        self.translation.forms[tensor] = form = self._record_form(tensor, value.extents, stride or usual or ())
        require_bounded(attrs, *([self.guards.value(x) for x in part] for part in form))  # before it can grow further
        if not attrs.is_virtual:
            self.results.append((tensor, form, result))

    def _computed(self, value_of: Callable[[int], Array]) -> list[Any]:
        """Runs the current node's formula."""

        def given(argument: Any) -> Any:
            if type(argument) is tuple:
                return tuple(map(given, argument))
            return value_of(argument.index) if type(argument) is Ref else argument

        kind, arguments = KINDS[self.operation.kind], self.operation.arguments
        found = kind.formula(self, **kind.for_formula({name: given(x) for name, x in arguments.items()}))
        return found if isinstance(found, list) else [found]

    def scored(self, function: Scores, score: Array, scoring: Scoring) -> Array:
        """Applies a user's score function to one score."""
        known, attention = scoring.known, self.operation
        known[function.given.index] = score

        def value_of(tensor: int) -> Array:
            return known[tensor] if tensor in known else scoring.pick(str(self.attrs(tensor)), self.read(tensor))

        for op in self.description.leading_to([function.result.index]):
            if op.outputs[0] in self.score_tensors and op.outputs[0] not in known:
                self.operation, self.scoring = op, scoring
                with _errors_naming(op):
                    known[self.output()] = self.format(self.output()).rounded(self._computed(value_of)[0])
        self.operation, self.scoring = attention, None
        return value_of(function.result.index)

    def add(self, op: Operation) -> None:
        self.operation = op
        outputs = [tensor for tensor in op.outputs if tensor is not None]

        def computed() -> tuple[Array, ...]:
            for tensor, result in zip(op.outputs, self._computed(self.read), strict=False):
                if tensor is not None:
                    self._finish(tensor, result)
            made = (*outputs, *(ref.index for ref in op.operands))  # links among those may have been written
            return tuple(self.values[tensor] for tensor in made if tensor in self.values)

        with _errors_naming(op):
            if self.score_tensors.isdisjoint(ref.index for ref in op.operands):
                self.labelled(op.kind, computed)
            elif KINDS[op.kind].is_pointwise and self.attrs(outputs[0]).is_virtual:
                self.score_tensors.update(outputs)
            else:
                raise cudnnGraphNotSupportedError(
                    "it uses an attention's scores, which are never in memory. Only pointwise nodes can, and their "
                    "outputs must stay virtual."
                )

    def _stored(self, tensor: int, result: Output, stored: storage.Storage, memory: Array) -> Array:
        if not stored.ragged or result.lengths is None:
            return stored.store(self.values[tensor], memory)
        layout = stored.ragged.up_to(result.lengths, "an attention's output")
        if not result.packed:
            return layout.store(self.values[tensor], memory)
        packing, value = result.packed
        return packing.store(layout, self.rounded(tensor, value), memory)

    def finished(self) -> Translation:
        if not self.results:
            raise GraphError("the graph has no output. Mark one with set_output(True).")
        writes = {}
        for tensor, form, result in self.results:
            stored, memory = self._memory(tensor, form, result.blocks, is_output=True)
            if 0 not in form.dim:
                store = functools.partial(self._stored, tensor, result, stored, memory)
                writes[len(self.buffers) - 1] = self.labelled("store", store).node
        self.translation.graph = Graph(tuple(self.buffers), (), writes, self.labels, stored=tuple(self.tables))
        return self.translation


def translate(description: Description, tf32: bool) -> Translation:
    """Translates a description that has passed `checks`. With `tf32`, a GPU may round float32 matmul operands."""
    call = Call(description, tf32)
    # A ragged offset may be made after the node that needs it.
    first = description.leading_to(x.ragged_offset for x in description.tensors if x.ragged_offset is not None)
    with call.active():
        for op in {op.outputs: op for op in (*first, *description.nodes)}.values():
            call.add(op)
        return call.finished()
