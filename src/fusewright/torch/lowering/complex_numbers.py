"""Complex arithmetic on real tensors whose last axis holds the two parts, as `view_as_real` lays them out."""

from fusewright.ops import views
from fusewright.ops.array import Array
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import where
from fusewright.torch.lowering.registry import Op, Result, lowers


def _is_real_part() -> Result:
    return iota((2,), 0) == 0


@lowers("fusewright::complex_pair")
def _pair(_: Op, real: Array, imaginary: Array) -> Result:
    return where(_is_real_part(), real[..., None], imaginary[..., None])


@lowers("fusewright::complex_multiply")
def _multiply(_: Op, a: Array, b: Array) -> Result:
    crossed = views.flip(a, axis=-1) * b[..., 1:]
    return a * b[..., :1] + where(_is_real_part(), -crossed, crossed)
