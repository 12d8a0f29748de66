"""PyTorch tensors. PyTorch's private names are quicker than its public ones, and are used only where they exist."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad, profiler

from fusewright.backends.cpu.scopes import annotating
from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import ArgumentError, Deferred, DTypeError
from fusewright.runtime.adapters import KNOWN
from fusewright.runtime.adapters.base import Adapter, Caller, Recogniser, TensorView, alignment, recognise_none
from fusewright.runtime.executable import Empty, Run
from fusewright.runtime.memory import HOST, Device, Layout

#: Makes a tensor of a shape, strides and dtype.
Allocator: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], Any], Any]
_DTYPES = {dtype: getattr(torch, name) for name, dtype in (dt.DTYPES | dt.CODES).items() if hasattr(torch, name)}


def _private(path: str, default: Any = None) -> Any:
    """A name under `torch._C`."""
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch._C)
    return default if found is None else found


#: These skip the dispatcher. The CUDA one allocates on the current device.
_ALLOCATORS = {kind: _private(f"_dynamo.guards._empty_strided_{kind}") for kind in ("cpu", "cuda")}
#: Compares types, dtypes, devices, shapes, strides and lazy negation in C++, several times as fast as `borrow`.
_Guards = _private("_dynamo.guards.TensorGuards")
#: These take a tenth of the time of the public calls.
current_stream = _private("_cuda_getCurrentRawStream", lambda number: torch.cuda.current_stream(number).cuda_stream)
_current_device = _private("_cuda_getDevice", torch.cuda.current_device)
increment_versions = _private("_increment_version", torch.autograd.graph.increment_version)
#: The level is negative outside forward mode. Without it, every tensor is asked for its tangent.
_forward_mode = forward_ad if hasattr(forward_ad, "_current_level") else types.SimpleNamespace(_current_level=0)
#: Its flag says whether `torch.profiler` is on. Without it, a profile does not list CPU kernels.
profiling = profiler if hasattr(profiler, "_is_profiler_enabled") else types.SimpleNamespace(_is_profiler_enabled=False)
#: A context in which `torch.profiler` lists this thread's CPU kernels. It sees a GPU's by itself.
kernels_in_profile = functools.partial(annotating, _private("_profiler._RecordFunctionFast", profiler.record_function))


def _has_tangent(tensor: Any) -> bool:
    return not isinstance(tensor, StandIn) and forward_ad.unpack_dual(tensor).tangent is not None


def is_plain(x: Any) -> bool:
    """Whether it is a tensor of strided memory, and gives no meaning of its own to ops."""
    is_tensor = isinstance(x, torch.Tensor) and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_tensor and x.layout is torch.strided and not x.is_nested


def needs_python(is_on_cpu: bool) -> bool:
    """Whether a launch must pass through this adapter, which refuses tangents and lists CPU kernels in profiles."""
    return _forward_mode._current_level >= 0 or (is_on_cpu and profiling._is_profiler_enabled)


def torch_dtype(dtype: dt.DType) -> Any:
    if dtype not in _DTYPES:
        raise DTypeError(f"a result is {dtype}, which PyTorch lacks. Pack it with fw.bitcast, or convert it.")
    return _DTYPES[dtype]


def _through_dispatcher(place: torch.device) -> Allocator:
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=place)


def allocator(place: torch.device) -> Allocator:
    """The quickest that serves the device now."""
    quickest: Allocator | None = _ALLOCATORS[place.type]
    if quickest and (place.type == "cpu" or _current_device() == place.index):
        return quickest
    return _through_dispatcher(place)


def _emptier(allocate: Allocator) -> Empty:
    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: dt.DType) -> tuple[Any, int]:
        array = allocate(shape, strides, _DTYPES.get(dtype) or torch_dtype(dtype))
        return array, array.data_ptr()

    return empty


class Torch(Adapter):
    name = "PyTorch"

    def borrow(self, array: Any) -> TensorView:
        if array.requires_grad and torch.is_grad_enabled():
            raise Deferred(
                "a tensor requires grad, and only a fw.jit function has gradients. "
                "Call under torch.no_grad(), or pass tensor.detach()."
            )
        if _forward_mode._current_level >= 0 and _has_tangent(array):
            raise ArgumentError("a tensor has a tangent, and fusewright has no forward mode. Pass its primal.")
        try:
            pointer, strides = array.data_ptr(), array.stride()
        except RuntimeError as error:
            raise ArgumentError(f"only tensors with plain strided memory are supported ({error}).") from None
        key = self, array.dtype, array.shape, strides, array.device, array.is_neg(), pointer % VECTOR_BYTES, not pointer
        return key, pointer, array, None

    def recogniser(self, arrays: Sequence[Any], any_size: bool = False) -> Recogniser:
        if _Guards is None or not all(map(is_plain, arrays)):
            return recognise_none
        sizes = [[None] * x.ndim for x in arrays] if any_size else None
        check = _Guards(*arrays, dynamic_dims_sizes=sizes, dynamic_dims_strides=sizes).check
        address, offset = torch.Tensor.data_ptr, VECTOR_BYTES.__rmod__
        try:
            offsets = [offset(address(x)) for x in arrays]  # weights that are mapped from a file may have any
        except RuntimeError:  # one has no memory
            return recognise_none
        is_aligned = not any(offsets)

        def recognise(others: Sequence[Any]) -> tuple[int, ...] | None:
            if check(*others) and _forward_mode._current_level < 0:
                found = tuple(map(address, others))
                is_alike = (
                    math.gcd(VECTOR_BYTES, *found) == VECTOR_BYTES if is_aligned else [*map(offset, found)] == offsets
                )
                if is_alike and all(found):
                    return found
            return None

        return recognise if recognise(arrays) else recognise_none

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def layout(key: tuple[Any, ...]) -> Layout:
        _, own_dtype, shape, strides, place, negated, offset, null = key
        if place.type not in ("cpu", "cuda") or (place.type == "cuda" and torch.version.hip):
            raise ArgumentError(f"a tensor is on {place}; only the CPU and NVIDIA GPUs are supported. Move it to one.")
        if null and 0 not in shape:
            raise ArgumentError("a tensor has no memory behind it. Pass one that holds its values.")
        dtype, device = dt.as_dtype(own_dtype), Device(place.type, place.index or 0)
        # Weights that are mapped from a file may start on any byte, which the CPU allows.
        known = 1 if device == HOST and offset % dtype.itemsize else alignment(offset, dtype, device)
        return Layout(dtype, tuple(shape), strides, device, known, negated=negated)

    def in_bytes(self, key: tuple[Any, ...]) -> Layout:
        return self.layout((self, torch.uint8, *key[2:]))

    def caller(self, device: Device, like: Any) -> Caller:
        place, number = torch.device(str(device)), device.number
        empty = _emptier(_through_dispatcher(place))
        allocate = _ALLOCATORS[device.kind]
        quickly = empty if allocate is None else _emptier(allocate)
        if device.kind == "cpu":

            def call(run: Run, pointers: Sequence[int], numbers: Sequence[Any], _: Any) -> tuple[Any, ...] | None:
                if not profiling._is_profiler_enabled:
                    return run(pointers, numbers, quickly, 0)
                with kernels_in_profile():
                    return run(pointers, numbers, quickly, 0)

            return call
        return lambda run, pointers, numbers, _: run(
            pointers, numbers, quickly if _current_device() == number else empty, current_stream(number)
        )

    def written(self, tensor_view: TensorView) -> None:
        increment_versions((tensor_view[2],))


class StandIn:
    """A placeholder for planning with a tensor before it exists. Those of different allocations do not overlap."""

    requires_grad = False

    def __init__(
        self, allocation: int, dtype: Any, shape: Sequence[int], strides: tuple[int, ...], device: Any, offset: int = 0
    ) -> None:
        self.dtype, self.shape, self.device = dtype, tuple(shape), device
        self.stride, self.is_neg = lambda: strides, lambda: False
        self.data_ptr = lambda: (allocation + 1 << 44) + offset * dtype.itemsize


_TORCH = KNOWN[StandIn] = Torch()


class _Traced(Deferred):
    traces = True


def adapter(kind: Any) -> Adapter:
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        message = f"{kind.__name__} gives its own meaning to ops, which would be ignored. Pass a plain tensor."
        raise (_Traced if kind.__name__ in ("FakeTensor", "FunctionalTensor") else ArgumentError)(message)
    return _TORCH
