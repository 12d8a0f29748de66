"""Plans for a GPU that need not be there."""

from unittest import mock

import numpy as np

from fusewright.ir.target import cuda_target
from fusewright.runtime import cuda
from fusewright.runtime.adapters import KNOWN
from fusewright.runtime.adapters.base import alignment
from fusewright.runtime.adapters.numpy import NumPy
from fusewright.runtime.memory import Device


class Pretend(np.ndarray):
    """A NumPy array that claims to be on a GPU."""


class PretendAdapter(NumPy):
    def borrow(self, array):
        key, pointer, *rest = super().borrow(array)
        return (*key, pointer % 16), pointer, *rest

    def layout(self, key):
        layout, device = super().layout(key[:-1]), Device("cuda")
        return layout._replace(device=device, alignment=alignment(key[-1], layout.dtype, device))


KNOWN[Pretend] = PretendAdapter()


def cuda_plan(function, *args, arch=90):
    import fusewright as fw

    args = [x.view(Pretend) if isinstance(x, np.ndarray) else x for x in args]
    with mock.patch.object(cuda, "target", lambda _: cuda_target(arch)):
        return fw.jit(function).plan(*args)
