"""The memory-bound patterns as plain PyTorch functions, and a seeded draw of their shapes, dtypes and layouts."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

aten = torch.ops.aten
bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32

#: The shared memory of a cluster of eight blocks, and the size of a memory sector.
ON_CHIP_BYTES, SECTOR_BYTES = 8 * 227 * 1024, 32


class Case(NamedTuple):
    name: str
    fn: Callable
    inputs: Callable  # takes the device, and the mean of the data
    reread: int = 0  # the bytes that are needed both before and after a reduction too large to stay on chip


class Draw:
    """The random choices of one case. `odd` makes every free length odd; otherwise they are multiples of 8."""

    def __init__(self, seed: str, odd: bool, scale: float) -> None:
        self.random, self.odd, self.scale = random.Random(seed), odd, scale
        self.dtype = self.random.choice([bf16, bf16, f16, f32])
        self.bytes = self.between(55e6, 500e6) * scale

    def between(self, low: float, high: float) -> float:
        return math.exp(self.random.uniform(math.log(low), math.log(high)))

    def rounded(self, length: float) -> int:
        grain = 8 if length > 8 else 2
        return max(3, math.ceil(length) | 1) if self.odd else math.ceil(length / grain) * grain

    def length(self, low: int, high: int) -> int:
        return self.rounded(self.between(low, max(low, min(high, high * math.sqrt(self.scale)))))

    def rest(self, arrays: float, *lengths: int) -> int:
        """Returns the remaining length at which this many full-size arrays add up to the case's memory traffic."""
        return self.rounded(self.bytes / (arrays * self.dtype.itemsize * math.prod(lengths)))

    def reread(self, arrays: int, shape: tuple, reduced: int, run: int) -> int:
        """Returns the bytes that must be read twice. `run` is how many of a reduction's elements are contiguous."""
        size = self.dtype.itemsize
        held = arrays * reduced * size * max(1, SECTOR_BYTES / (run * size))
        return arrays * math.prod(shape) * size if held > ON_CHIP_BYTES else 0

    def case(self, name: str, fn: Callable, *shapes: tuple, prepare: Callable | None = None, reread: int = 0) -> Case:
        def inputs(device: str, mean: float = 0.0) -> tuple:
            first, *others = (torch.randn(shape, device=device) for shape in shapes)
            arrays = tuple(x.to(self.dtype) for x in (first + mean, *others))
            return prepare(*arrays) if prepare else arrays

        dtype = str(self.dtype).removeprefix("torch.")
        return Case(f"{name} {dtype} {'x'.join(map(str, shapes[0]))}", fn, inputs, reread)


def _matrix(d: Draw, arrays: float, low: int, high: int) -> tuple[int, int]:
    n = d.length(low, high)
    return d.rest(arrays, n), n


def softmax(d):
    m, n = _matrix(d, 2, 2, 2**20)
    name, fn = d.random.choice([("softmax", torch.softmax), ("log_softmax", torch.log_softmax)])
    return d.case(name, lambda x: fn(x, -1), (m, n), reread=d.reread(1, (m, n), n, n))


def layer_norm(d):
    m, n = _matrix(d, 2, 2, 2**20)
    fn = lambda x, w, b: F.layer_norm(x, (n,), w, b)  # noqa: E731
    return d.case("layer_norm", fn, (m, n), (n,), (n,), reread=d.reread(1, (m, n), n, n))


def add_rms_norm(d):
    m, n = _matrix(d, 4, 64, 32768)
    return d.case("add_rms_norm", lambda x, r, w: (F.rms_norm(h := x + r, (n,), w, 1e-6), h), (m, n), (m, n), (n,))


def row_sum(d):
    return d.case("row_sum", lambda x: x.sum(-1), _matrix(d, 1, 2, 2**20))


def column_sum(d):
    return d.case("column_sum", lambda x: x.sum(0), _matrix(d, 1, 8, 2**17))


def middle_axis(d):
    b, c = d.length(8, 2048), d.length(16, 2048)
    if d.random.random() < 0.5:
        return d.case("middle_mean", lambda x: x.mean(1), (d.rest(1, b, c), b, c))
    return d.case("middle_softmax", lambda x: x.softmax(1), (d.rest(2, b, c), b, c))


def several_axes(d):
    b, c = d.length(8, 512), d.length(16, 4096)
    if d.random.random() < 0.5:
        return d.case("outer_and_inner_max", lambda x: x.amax((0, 2)), (d.rest(1, b, c), b, c))
    return d.case("mean_squared_error", F.mse_loss, *[(d.rest(2, b, c), b, c)] * 2)


def norm_backward(d):
    m, n = _matrix(d, 3, 128, 16384)

    def layer(x, g, mean, inverse, w, b):
        return aten.native_layer_norm_backward(g, x, (n,), mean, inverse, w, b, [True] * 3)

    def rms(x, g, _, inverse, w, __):
        normed, weighted = x.to(inverse.dtype) * inverse, g.to(inverse.dtype) * w
        dx = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * inverse
        return dx.to(x.dtype), (g * normed).sum(0).to(w.dtype)

    fn = d.random.choice([layer, rms])

    def prepare(x, g, w, b):
        variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
        w, b = (w, b) if x.is_cuda else (w.float(), b.float())  # on a CPU, eager needs the statistics' dtype
        return x, g, mean, (variance + (mean * mean if fn is rms else 0) + 1e-5).rsqrt(), w, b

    return d.case(f"{fn.__name__}_norm_backward", fn, (m, n), (m, n), (n,), (n,), prepare=prepare)


class Image(NamedTuple):
    shape: tuple[int, int, int, int]
    layout: str

    def laid_out(self, *arrays):
        order = torch.channels_last if self.layout == "nhwc" else torch.contiguous_format
        return tuple(x.contiguous(memory_format=order) if x.ndim == 4 else x for x in arrays)


def _image(d: Draw, arrays: int, groups: int = 1) -> Image:
    c, side = groups * d.length(max(2, 16 // groups), 1024 // groups), d.length(7, 128)
    while 3 * arrays * c * side * side * d.dtype.itemsize > 2 * d.bytes and side > 8:
        side = d.rounded(side / 2)
    return Image((d.rest(arrays, c, side, side), c, side, side), d.random.choice(["nchw", "nhwc"]))


def batch_norm(d):
    residual = d.random.random() < 0.5
    (n, c, h, w), layout = image = _image(d, 2 + residual)

    def fn(x, scale, shift, *skip):
        y = F.batch_norm(x, None, None, scale, shift, training=True)
        return F.relu(y + skip[0] if skip else y)

    reread = d.reread(1, image.shape, n * h * w, h * w if layout == "nchw" else 1)
    name, shapes = f"batch_norm{'_add' * residual}_relu {layout}", [image.shape, (c,), (c,), *[image.shape] * residual]
    return d.case(name, fn, *shapes, prepare=image.laid_out, reread=reread)


def batch_norm_backward(d):
    (n, c, h, w), layout = image = _image(d, 3)

    def fn(x, g, scale, mean, inverse):
        return aten.native_batch_norm_backward(g, x, scale, None, None, mean, inverse, True, 1e-5, [True] * 3)

    def prepare(x, g, scale):
        variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
        return image.laid_out(x, g, scale.float(), mean, (variance + 1e-5).rsqrt())

    reread = d.reread(2, image.shape, n * h * w, h * w if layout == "nchw" else 1)
    return d.case(f"batch_norm_backward {layout}", fn, image.shape, image.shape, (c,), prepare=prepare, reread=reread)


def group_norm(d):
    groups = d.random.choice([0, 8, 32])  # with 0, an instance norm
    (_, c, h, w), layout = image = _image(d, 2, groups or 1)

    def fn(x, scale, shift):
        return F.silu(F.group_norm(x, groups, scale, shift) if groups else F.instance_norm(x, None, None, scale, shift))

    each = c // (groups or c)
    reread = d.reread(1, image.shape, each * h * w, each * (h * w if layout == "nchw" else 1))
    name = f"{'group' if groups else 'instance'}_norm_silu {layout}"
    return d.case(name, fn, image.shape, (c,), (c,), prepare=image.laid_out, reread=reread)


def group_norm_backward(d):
    groups = d.random.choice([8, 32])
    n, c, h, w = shape = _image(d, 3, groups).shape  # ATen's op takes only NCHW

    def fn(x, g, scale, mean, inverse):
        return aten.native_group_norm_backward(g, x, mean, inverse, scale, n, c, h * w, groups, [True] * 3)

    def prepare(x, g, scale):
        variance, mean = torch.var_mean(x.float().view(n, groups, -1), -1, correction=0)
        return x, g, scale, mean.to(x.dtype), (variance + 1e-5).rsqrt().to(x.dtype)

    reread = d.reread(2, shape, c // groups * h * w, h * w)
    return d.case("group_norm_backward nchw", fn, shape, shape, (c,), prepare=prepare, reread=reread)


def softmax_backward(d):
    m, n = _matrix(d, 3, 128, 2**18)
    fn = lambda g, y: aten._softmax_backward_data(g, y, -1, y.dtype)  # noqa: E731
    prepare = lambda g, x: (g, x.softmax(-1))  # noqa: E731
    return d.case("softmax_backward", fn, (m, n), (m, n), prepare=prepare, reread=d.reread(2, (m, n), n, n))


def cross_entropy(d):
    backward = d.random.random() < 0.5
    m, n = _matrix(d, 1 + backward, 30000, 2**18)

    def loss(x, target):
        return F.cross_entropy(x.to(torch.promote_types(x.dtype, f32)), target, reduction="sum")

    name, fn = ("cross_entropy_and_gradient", torch.func.grad_and_value(loss)) if backward else ("cross_entropy", loss)
    return d.case(name, fn, (m, n), prepare=lambda x: (x, torch.randint(n, (m,), device=x.device)))


def transpose(d):
    if d.random.random() < 0.5:
        m, n = _matrix(d, 3, 256, 32768)
        return d.case("transpose_add", lambda a, b: a + b.t(), (m, n), (n, m))
    image = _image(d, 2)
    other = torch.channels_last if image.layout == "nchw" else torch.contiguous_format
    fn = lambda x: F.relu(x).contiguous(memory_format=other)  # noqa: E731
    return d.case(f"relayout {image.layout}", fn, image.shape, prepare=image.laid_out)


def rope(d):
    def fn(x, cos, sin):
        a, b = x.chunk(2, -1)
        return x * cos + torch.cat([-b, a], -1) * sin

    size, heads, tokens = d.random.choice([64, 80, 96, 128]), d.length(4, 32), d.length(128, 2048)
    return d.case("rope", fn, (d.rest(2, heads, tokens, size), heads, tokens, size), (tokens, size), (tokens, size))


def concatenate(d):
    a, b = d.length(32, 4096), d.length(32, 4096)
    m = d.rest(2, a + b)
    return d.case("cat_bias_gelu", lambda x, y, w: F.gelu(torch.cat([x, y], -1) + w), (m, a), (m, b), (a + b,))


def gather(d):
    m, n = _matrix(d, 2, 128, 8192)
    fn = lambda table, ids, w: F.rms_norm(F.embedding(ids, table), (n,), w, 1e-6)  # noqa: E731
    prepare = lambda table, w: (table, torch.randperm(m, device=w.device), w)  # noqa: E731
    return d.case("embedding_rms_norm", fn, (m, n), (n,), prepare=prepare)


def quantise(d):
    block = d.random.choice([0, 32, 128])  # with 0, one scale for each row
    n = block * d.length(max(2, 512 // block), 16384 // block) if block else d.length(512, 16384)
    m = d.rest(1 + 1 / d.dtype.itemsize, n)

    def fn(x, w):
        wide = torch.promote_types(x.dtype, f32)
        y = F.rms_norm(x.to(wide), (n,), w.to(wide), 1e-6).view(m, -1, block or n)
        scale = y.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 448
        return (y / scale).to(torch.float8_e4m3fn).view(m, n), scale

    return d.case(f"rms_norm_fp8{f'_block{block}' * bool(block)}", fn, (m, n), (n,))


def optimizer(d):
    count = d.random.randint(16, 48)
    shares = [d.between(1, 100) for _ in range(count)]
    shapes = [(d.rounded(d.bytes / (5 * d.dtype.itemsize) * share / sum(shares)),) for share in shares]

    def fn(*arrays):
        weights, gradients, momenta = arrays[:count], arrays[count:-count], arrays[-count:]
        momenta = torch._foreach_add(torch._foreach_mul(momenta, 0.9), gradients)
        return torch._foreach_add(weights, momenta, alpha=-0.01), momenta

    return d.case(f"momentum_step_of_{count}", fn, *shapes * 3)


PATTERNS = (
    softmax, softmax, layer_norm, layer_norm, add_rms_norm, row_sum, column_sum, middle_axis, several_axes,
    norm_backward, norm_backward, batch_norm, batch_norm_backward, group_norm, group_norm, group_norm_backward,
    softmax_backward, cross_entropy, cross_entropy, transpose, transpose, rope, concatenate, gather, quantise,
    optimizer,
)  # fmt: skip


def sweep(seed: int = 0, rounds: int = 4, scale: float = 1.0) -> list[Case]:
    """Each round draws every pattern, and every other round has odd lengths. `scale` shrinks the traffic."""
    return [
        pattern(Draw(f"{seed} {turn} {place}", turn % 2 == 1, scale))
        for turn in range(rounds)
        for place, pattern in enumerate(PATTERNS)
    ]
