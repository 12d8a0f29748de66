"""`Graph`: a graph whose nodes take arrays, that builds itself, and that is called like a function."""

from __future__ import annotations

import collections
import functools
import importlib
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from fusewright.cudnn import handles, packs
from fusewright.cudnn.datatypes import _cudnn_to_torch_data_type, is_torch_available
from fusewright.cudnn.enums import data_type, heur_mode
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.formats import FORMATS
from fusewright.cudnn.graphs import pygraph
from fusewright.cudnn.nodes import KINDS
from fusewright.cudnn.tensors import tensor
from fusewright.runtime.adapters import adapter_for, has_dlpack, numpy
from fusewright.runtime.memory import HOST, Device, Layout, find_device

__all__ = ["Graph", "data_type", "get_default_handle", "heur_mode"]

_TENSOR_METHODS = "tensor", "tensor_like", "tensor_scalar"
_FORWARDED_METHODS = (
    "get_nodes",
    "get_workspace_size",
    "get_workspace_size_plan_at_index",
    "serialize",
    "deserialize",
    "query_tensor_attributes_of_uid",
)


def get_default_handle(stream: Any = None) -> int:
    """The shared handle of the current device, set to this stream or to PyTorch's current one."""
    device, torch = find_device(), sys.modules.get("torch")
    if stream is None and device != HOST and torch is not None:
        stream = torch.cuda.current_stream()
    handles.set_stream(handles.shared_handle(device), getattr(stream, "cuda_stream", stream))
    return handles.shared_handle(device)


def _empty(dim: Sequence[int], stride: Sequence[int], declared: data_type, device: Device, like: Any) -> Any:
    """Allocates an output with PyTorch. If PyTorch is missing, or `like` is another CPU array, it is of that kind."""
    kind = adapter_for(like)
    if (kind is None or kind.name == "PyTorch" or device != HOST) and is_torch_available():
        if (dtype := _cudnn_to_torch_data_type(declared)) is not None and declared is not data_type.FP4_E2M1:
            return importlib.import_module("torch").empty_strided(dim, stride, dtype=dtype, device=str(device))
    elif not FORMATS[declared].code and FORMATS[declared].vector == 1:
        own = FORMATS[declared].dtype
        if packs.is_dense(Layout(own, tuple(dim), tuple(stride), device, 1)):
            call = (kind or numpy.NUMPY).caller(device, like)
            return call(lambda _, __, empty, ___: empty(tuple(dim), tuple(stride), own), (), (), ())[0]  # type: ignore[index]
    raise GraphError(
        f"an output of {declared.name} with strides {stride} cannot be allocated here. Pass one, in a dict."
    )


class Graph:
    """A graph that is described in a `with` block and built at its end. Other keyword arguments are `pygraph`'s.

    A node's operand is called `node::parameter`, or `node::position`. A node with no name is `method.N`. With
    `handle="auto"`, or with none at all, it runs on PyTorch's current stream.
    """

    def __init__(
        self,
        *,
        handle: int | str | None = None,
        inputs: Sequence[Any] | None = None,
        outputs: Sequence[Any] | None = None,
        heuristics: Sequence[heur_mode] | None = None,
        workspace_alloc: bool = True,
        **kwargs: Any,
    ) -> None:
        for name, given in (("inputs", inputs), ("outputs", outputs), ("heuristics", heuristics)):
            if not isinstance(given, list | tuple | None):
                raise GraphError(f"{name} must be a list or a tuple, got {type(given).__name__}.")
        self._graph: pygraph | None = None
        self._handle, self._options, self._allocates = None if handle == "auto" else handle, kwargs, workspace_alloc
        self._heuristics = heuristics or [heur_mode.A, heur_mode.FALLBACK]
        self._pending_io = (inputs or (), outputs or ()) if inputs or outputs else None
        self._order: tuple[list[tensor], list[tensor]] | None = None
        self._arrays: dict[int, tuple[Any, tensor]] = {}  # each array is kept alive, so that its id is not reused
        self._named: dict[str, tensor] = {}
        self._counts = collections.Counter[str]()
        self._node_names: set[str] = set()
        self._thread_local = threading.local()  # calls that overlap cannot share a workspace

    def __enter__(self) -> Graph:
        if self._graph is not None:
            raise GraphError("this Graph has been entered before. Make another.")
        self._graph = pygraph(handle=self._handle, **self._options)  # type: ignore[arg-type]
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._graph = None
            return
        self._inner.build(self._heuristics)
        if self._pending_io:
            self.set_io_tuples(*self._pending_io)

    @property
    def _inner(self) -> pygraph:
        if self._graph is None:
            raise GraphError("there is no graph. Describe one inside `with Graph() as graph:`.")
        return self._graph

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(pygraph, name):
            raise AttributeError(f"Graph has no attribute {name!r}")
        if name in KINDS:
            return functools.partial(self._add, name)
        if name not in (*_TENSOR_METHODS, *_FORWARDED_METHODS):
            raise GraphError(f"a Graph builds and runs itself, so it has no {name}. Use pygraph for that.")
        method: Callable[..., Any] = getattr(self._inner, name)
        return method

    def _operand(self, name: str, value: Any, found: dict[str, tensor]) -> Any:
        if isinstance(value, tuple | list):
            return type(value)([self._operand(f"{name}::{at}", item, found) for at, item in enumerate(value)])
        if has_dlpack(type(value)):
            if id(value) not in self._arrays:
                self._arrays[id(value)] = value, self._inner.tensor_like(value)
            value = self._arrays[id(value)][1]
        if isinstance(value, tensor):
            found[name] = value
        return value

    def _add(self, kind: str, /, *args: Any, **kwargs: Any) -> Any:
        name, found = kwargs.setdefault("name", f"{kind}.{self._counts[kind]}"), dict[str, tensor]()
        if isinstance(name, str) and name in self._node_names:
            raise GraphError(f"the graph has a node named {name!r}. Choose another name.")
        placed = [self._operand(f"{name}::{at}", x, found) for at, x in enumerate(args)]
        named = {key: self._operand(f"{name}::{key}", x, found) for key, x in kwargs.items()}
        result = getattr(self._inner, kind)(*placed, **named)
        self._counts[kind] += 1
        self._node_names.add(self._inner._nodes[-1].name)
        outputs = filter(None, result if isinstance(result, list) else [result])
        self._named |= found | {item.get_name(): item for item in outputs}
        return result

    @functools.cached_property
    def _pack_tensors(self) -> tuple[list[tensor], list[tensor]]:
        """The inputs and the outputs that a pack must hold."""
        instance, items = self._inner._instance, list(self._inner._tensors)
        assert instance
        needed = [x.position for x in instance.declarations if x.attrs.value is None]
        made = instance.translation.forms  # of the tensors that nodes make
        return [items[at] for at in needed if at not in made], [items[at] for at in needed if at in made]

    def _find(self, key: Any) -> tensor | None:
        if isinstance(key, tensor):
            return key
        if isinstance(key, str) and key in self._named:
            return self._named[key]
        if isinstance(key, str | int):
            items = itertools.chain(*self._pack_tensors, self._inner._tensors)
            return next((item for item in items if key in (item.get_name(), item.get_uid())), None)
        return self._arrays.get(id(key), (None, None))[1]

    def _name_of(self, item: tensor) -> str:
        return next((name for name, known in self._named.items() if known is item), item.get_name())

    def set_io_tuples(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Sets the order of a call's arguments and results. Each is a name, a tensor, or an array given to a node."""
        if not isinstance(inputs, list | tuple) or not isinstance(outputs, list | tuple):
            raise GraphError("inputs and outputs must be lists or tuples.")
        if not self._inner.get_execution_plan_count():
            self._pending_io = inputs, outputs
            return
        order: tuple[list[tensor], list[tensor]] = [], []
        for role, keys, found in zip(("input", "output"), (inputs, outputs), order, strict=True):
            for at, key in enumerate(keys):
                item = self._find(key)
                if item is None or item.get_is_virtual() or item in found:
                    raise GraphError(f"{role} {at} is not in the graph, is virtual, or is there twice.")
                found.append(item)
        for item in itertools.chain(*self._pack_tensors):
            if item not in (*order[0], *order[1]):
                raise GraphError(
                    f"{self._name_of(item)!r} is not virtual, so it must be among the inputs or the outputs."
                )
        self._order = order

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the graph on a dict, to which it adds missing outputs, or on inputs in the order of `set_io_tuples`.

        Keyword arguments are those of `pygraph.execute`.
        """
        if not self._inner.get_execution_plan_count():
            raise GraphError("the graph is built at the end of its `with` block. Call it after that.")
        handle = kwargs.pop("handle", self._handle)
        handle = get_default_handle() if handle in (None, "auto") else handle
        device, is_dict = handles.placement_of(handle).device, len(args) == 1 and isinstance(args[0], dict)
        if is_dict:
            pack = {self._find(key): array for key, array in args[0].items()}
            outputs = [item for item in self._pack_tensors[1] if item not in pack]
        elif self._order is None or len(args) != len(self._order[0]):
            wanted = "set_io_tuples first" if self._order is None else f"it with {len(self._order[0])} arrays"
            raise GraphError(f"the graph got {len(args)} arguments. Call {wanted}, or pass a dict.")
        else:
            pack, outputs = dict(zip(self._order[0], args, strict=True)), self._order[1]
        like = next((pack.get(item) for item in self._pack_tensors[0] if not item.get_is_pass_by_value()), None)
        made = [_empty(item.get_dim(), item.get_stride(), item.get_data_type(), device, like) for item in outputs]
        workspace = kwargs.pop("workspace") if "workspace" in kwargs else self._own_workspace(handle, device, like)
        self._inner.execute(pack | dict(zip(outputs, made, strict=True)), workspace, handle, **kwargs)
        if is_dict:
            args[0].update(zip(map(self._name_of, outputs), made, strict=True))
        return args[0] if is_dict else made[0] if len(made) == 1 else made

    def _own_workspace(self, handle: int, device: Device, like: Any) -> Any:
        if not self._allocates:
            raise GraphError("with workspace_alloc=False, each call needs a workspace.")
        size = self._inner.get_workspace_size(handle)
        workspaces = vars(self._thread_local).setdefault("workspaces", {})
        if size and device not in workspaces:
            workspaces[device] = _empty([size], [1], data_type.UINT8, device, like)
        return workspaces.get(device)
