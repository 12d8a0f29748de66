"""JAX arrays. They are immutable, and JAX lends a stream for outside work instead of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError
from fusewright.runtime.adapters import dlpack, numpy
from fusewright.runtime.adapters.base import Adapter, Caller, Results, TensorView
from fusewright.runtime.executable import Run
from fusewright.runtime.memory import Device


@functools.cache
def _lent_stream(place: Any) -> int:
    """One stream for each device. JAX rotates among several, and operands must be ready on the kernels' own."""
    return int(place.get_stream_for_external_ready_events())


@functools.lru_cache(maxsize=256)
def _maker(shape: tuple[int, ...], dtype: DType, place: Any) -> Any:
    return jax.jit(lambda: jax.numpy.zeros(shape, dtype.numpy), out_shardings=jax.sharding.SingleDeviceSharding(place))


class Jax(Adapter):
    name, row_major_only = "JAX", True

    def borrow(self, array: Any) -> TensorView:
        place, *others = array.devices()
        if others or place.platform not in ("cpu", "gpu"):
            raise ArgumentError("a JAX array must be whole on one CPU or NVIDIA GPU. Move it with jax.device_put.")
        if place.platform == "cpu":
            key, pointer, _, held = numpy.NUMPY.borrow(np.asarray(array))
            layout = numpy.NUMPY.layout(key)
        else:
            held = array.__dlpack__(stream=_lent_stream(place))
            pointer, layout = dlpack.describe(held)
        return (self, layout._replace(writable=False), place), pointer, array, held

    def caller(self, device: Device, like: Any) -> Caller:
        (place,), gpu = like.devices(), device.gpu

        def on_host(run: Run, pointers: Sequence[int], numbers: Sequence[Any], _: Sequence[TensorView]) -> Results:
            results = run(pointers, numbers, functools.partial(numpy.empty, aligned=True), 0)
            with jax.enable_x64(True):  # or 64-bit results would be narrowed
                return results and tuple(
                    jax.device_put(x, place, may_alias=True) if isinstance(x, np.ndarray) else x for x in results
                )

        if gpu is None:
            return on_host

        def on_gpu(run: Run, pointers: Sequence[int], numbers: Sequence[Any], views: Sequence[TensorView]) -> Results:
            stream, held = _lent_stream(place), list(views)

            def empty(shape: tuple[int, ...], _: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
                held.append(self.borrow(_maker(shape, dtype, place)()))
                return held[-1][2], held[-1][1]

            with jax.enable_x64(True):
                results = run(pointers, numbers, empty, stream)
                # JAX's allocator knows nothing of the lent stream, and would reuse a dropped array's memory at once.
                gpu.keep_alive(held, stream)
                return results and tuple(
                    jax.dlpack.from_dlpack(dlpack.Pending(x, device, stream)) if isinstance(x, jax.Array) else x
                    for x in results
                )

        return on_gpu


_JAX = Jax()


def adapter(kind: type) -> Adapter:
    if issubclass(kind, jax.core.Tracer):
        raise ArgumentError("fusewright cannot run inside jax.jit, jax.grad or jax.vmap. Call it outside them.")
    return _JAX
