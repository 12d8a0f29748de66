"""Attention problems with any mix of features, and what PyTorch makes of them when they are written out."""

import dataclasses
import functools
import math
import os

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.backends.cuda import nvrtc
from tests.support import HAS_GPU, HAS_NVRTC, bfloat16, call, compiled, normal, to_device
from tests.templates.matmul_support import laid_out

#: Each takes fusewright or torch, and the arrays of `Case.tables`.
SCORE_MODS = {
    "cap": lambda xp, t: lambda s, b, h, i, j: 5 * xp.tanh(s / 5),
    "heads": lambda xp, t: lambda s, b, h, i, j: s * xp.sigmoid(t["of_heads"][h]) + t["of_keys"][b, h, j],
    "distance": lambda xp, t: lambda s, b, h, i, j: s + t["of_distances"][h, xp.clip(j - i, -8, 8) + 8],
}
MASK_MODS = {
    "documents": lambda t: lambda b, h, i, j: t["documents"][b, i] == t["documents"][b, j],
    "stripes": lambda t: lambda b, h, i, j: ((i // 70 + j // 130 + h) % 3 != 0) & ((i + j) % 7 != 0),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """Where a sequence has ended, and between rows and pages, memory holds NaN."""

    batch: int = 1
    heads: tuple = (1, 1, 1)
    queries: int = 70
    keys: int = 150
    sizes: tuple = (16, 16)
    dtype: type = bfloat16
    causal: bool = False
    align: str = "top_left"
    window: object = None
    scale: float | None = None
    score_mod: str | None = None
    mask_mod: str | None = None
    block_mask: str | None = None  # "bool" or "bits"
    bias: tuple | None = None  # the axes along which it varies
    alibi: str | None = None  # "usual" or "given"
    sinks: bool = False
    dropout: float = 0.0
    q_lengths: tuple | None = None
    kv_lengths: tuple | None = None
    ragged: str = ""  # "q", "k" or both
    page: int = 0
    layout: str = "row"
    tokens_first: bool = False
    backward: bool = True
    seed: int = 0

    def normal(self, number, *shape, dtype=None):
        return normal(*shape, dtype=dtype or self.dtype, seed=self.seed * 100 + number)

    @functools.cached_property
    def lengths(self):
        return [np.array(given or [n] * self.batch) for given, n in self._sides]

    @property
    def _sides(self):
        return (self.q_lengths, self.queries), (self.kv_lengths, self.keys)

    @functools.cached_property
    def floats(self):
        """The arrays that have gradients, padded to one length."""
        (heads, *shared), (size, v_size), grid = self.heads, self.sizes, self.grid
        found = {"q": self.normal(0, self.batch, heads, self.queries, size)}
        found["k"] = self.normal(1, self.batch, shared[0], self.keys, size)
        found["v"] = self.normal(2, self.batch, shared[1], self.keys, v_size)
        shapes = {
            "heads": {"of_heads": [heads], "of_keys": [*grid[:2], self.keys]},
            "distance": {"of_distances": [heads, 17]},
        }
        shapes = shapes.get(self.score_mod, {}) | ({"sinks": [heads]} if self.sinks else {})
        found |= {
            name: self.normal(3 + at, *shape, dtype=np.float32) for at, (name, shape) in enumerate(shapes.items())
        }
        if self.bias is not None:
            found["bias"] = self.normal(7, *(n if axis in self.bias else 1 for axis, n in enumerate(grid)))
        if self.alibi == "given":
            found["alibi"] = np.abs(self.normal(8, *grid[:2], dtype=np.float32)) / 16
        return found

    @property
    def grid(self):
        return self.batch, self.heads[0], self.queries, self.keys

    @functools.cached_property
    def tables(self):
        random, longest = np.random.default_rng(self.seed), max(self.queries, self.keys)
        found = {"documents": np.cumsum(random.random((self.batch, longest)) < 0.012, axis=1, dtype=np.int32)}
        found["blocks"] = random.random((self.batch, 1, *(-(-n // 128) for n in self.grid[2:]))) < 0.7
        found["survivors"] = random.random(self.grid) >= self.dropout
        return found

    @functools.cached_property
    def cotangents(self):
        shape = self.grid[:3]
        return self.normal(9, *shape, self.sizes[1]), self.normal(10, *shape, dtype=np.float32)

    @functools.cached_property
    def pages(self):
        """Each sequence's pages in a pool that has one more. Entries beyond a length name none."""
        count = -(-self.keys // self.page)
        table = np.random.default_rng(self.seed).permutation(self.batch * count + 1)[1:].reshape(self.batch, count)
        return np.where(np.arange(count) * self.page < self.lengths[1][:, None], table, -7).astype(np.int32)

    def places(self, side):
        """Where each sequence's rows lie in memory, and its outer shape."""
        lengths, longest = self.lengths[side], self._sides[side][1]
        b, at = np.nonzero(np.arange(longest) < lengths[:, None])
        if side and self.page:
            return (b, at), (self.pages[b, at // self.page], at % self.page), (self.pages.size + 1, self.page)
        if "qk"[side] in self.ragged:
            return (b, at), (0 * b, np.arange(len(b))), (1, len(b) + 3)
        return (b, at), (b, at), (self.batch, longest)

    def stored(self, x, side, filler=np.nan):
        (b, at), (outer, line), (count, lines) = self.places(side)
        memory = np.full((count, x.shape[1], lines, *x.shape[3:]), filler, x.dtype)
        memory[outer, :, line] = x[b, :, at]
        return memory

    def laid_out(self, x):
        if self.tokens_first:
            return laid_out(x.swapaxes(1, 2), self.layout).swapaxes(1, 2)
        return laid_out(x, self.layout)

    def function(self, floats, others, cotangents):
        def attend(floats):
            t = floats | others
            options = {name: t[name] for name in t.keys() & {"bias", "alibi", "sinks", *_PASSED}}
            options |= {"alibi": True} if self.alibi == "usual" else {}
            options |= {name: getattr(self, name) for name in ("causal", "align", "window", "scale", "dropout")}
            options |= {"score_mod": SCORE_MODS[self.score_mod](fw, t)} if self.score_mod else {}
            options |= {"mask_mod": MASK_MODS[self.mask_mod](t)} if self.mask_mod else {}
            return fw.attention(t["q"], t["k"], t["v"], return_lse=True, **options)

        (out, lse), pullback = fw.vjp(attend, floats)
        return {"out": out, "lse": lse} | (pullback(cotangents)[0] if self.backward else {})

    @functools.cached_property
    def arguments(self):
        floats = dict(self.floats)
        floats |= {name: self.laid_out(self.stored(floats[name], name != "q")) for name in "qkv"}
        others = {"documents": self.tables["documents"]} | ({"page_table": self.pages} if self.page else {})
        for side, name in enumerate(("q", "kv")):
            if name[0] in self.ragged:
                others[f"{name}_offsets"] = np.cumsum([0, *self.lengths[side]])
            elif self._sides[side][0] or (side and self.page):
                others[f"{name}_lengths"] = self.lengths[side].astype(np.int32)
        if self.block_mask:
            blocks = self.tables["blocks"]
            others["block_mask"] = blocks if self.block_mask == "bool" else np.packbits(blocks, -1, "little")
        others |= {"dropout_mask": self.tables["survivors"]} if self.dropout else {}
        of_out, of_lse = self.cotangents
        return floats, others, (self.laid_out(self.stored(of_out, 0)), self.stored(of_lse, 0))

    def run(self, device, compiles=False):
        """With `compiles` and no GPU, NVRTC must still take the attention kernels."""
        function = compiled(lambda *args: Case.function(self, *args))
        if compiles and device == "emulator" and HAS_NVRTC and not HAS_GPU:
            moved = fw.api.trees.map_leaves(lambda x: to_device(x, device), self.arguments)
            kernels = function.plan(*moved).kernels
            for kernel in (x for x in kernels if "attention" in x._pattern and x._code.target.kind == "cuda"):
                log = nvrtc.compile_source(kernel._code).log
                assert kernel._pattern.startswith("64x") or "Performance Loss" not in log, log  # decoding can afford it
        return call(device, function, *self.arguments)

    def written_out(self, dtype, device="cpu"):
        """By PyTorch, in the arrays' own layout. Below float64 that is its fused kernel, where that can do it."""
        wide = torch.promote_types(dtype, torch.float32)

        def tensor(x):
            own = dtype if x.dtype == self.dtype else wide
            return torch.tensor(x.astype(np.float64), device=device).to(own)

        floats = {name: tensor(x).requires_grad_() for name, x in self.floats.items()}
        t = floats | {name: torch.tensor(x, device=device) for name, x in self.tables.items()}
        b, h, i, j = (torch.arange(n, device=device).view(-1, *[1] * (3 - axis)) for axis, n in enumerate(self.grid))
        of_q, of_k = (torch.tensor(x, device=device)[b] for x in self.lengths)
        distance = j - i - (of_k - of_q if self.align == "bottom_right" else 0)
        left, right = (self.window - 1,) * 2 if isinstance(self.window, int) else self.window or (None, None)
        kept = ((i < of_q) & (j < of_k)).expand(self.grid)
        kept = kept & (distance <= 0) if self.causal else kept
        kept = kept if left is None else kept & (distance >= -left)
        kept = kept if right is None else kept & (distance <= right)
        kept = kept & MASK_MODS[self.mask_mod](t)(b, h, i, j) if self.mask_mod else kept
        kept = kept & t["blocks"][b, 0, i // 128, j // 128] if self.block_mask else kept
        added = t["bias"].to(wide) if "bias" in t else torch.zeros((), dtype=wide, device=device)
        if self.alibi:
            slopes = (
                t["alibi"][b, h]
                if "alibi" in t
                else torch.tensor(usual_slopes(self.heads[0]), dtype=wide, device=device)[h]
            )
            added = added + slopes * distance
        q, (k, v) = t["q"], (t[name].repeat_interleave(self.heads[0] // t[name].shape[1], 1) for name in "kv")
        scale = self.sizes[0] ** -0.5 if self.scale is None else self.scale
        products = q.to(wide) @ k.to(wide).mT * scale
        scores = products + added
        scores = SCORE_MODS[self.score_mod](torch, t)(scores, b, h, i, j) if self.score_mod else scores
        sink = (
            torch.where(i < of_q, t["sinks"][h] if self.sinks else -math.inf, -math.inf)
            .to(wide)
            .expand(*self.grid[:3], 1)
        )
        is_empty = ~kept.any(3, keepdim=True) & (sink == -math.inf)
        sink = torch.where(is_empty, 0, sink)  # an extra key with a value of zero
        logits = torch.cat([torch.where(kept, scores, -math.inf), sink], 3)
        lse = torch.where(is_empty[..., 0], -math.inf, logits.logsumexp(3))
        # A mask in 16 bits would lose most of what a function did to a score, and make PyTorch look worse than it is.
        is_coarse = dtype.itemsize == 2 and (self.score_mod or self.alibi)
        if dtype == torch.float64 or self.dropout or is_coarse:
            weights = logits.softmax(3)[..., :-1] * t["survivors"] / (1 - self.dropout)
            out = weights.to(dtype) @ v
        else:
            mask = torch.cat([torch.where(kept, scores - products if self.score_mod else added, -math.inf), sink], 3)
            k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
            # Its GPU kernels can give NaN gradients for a negative scale.
            out = F.scaled_dot_product_attention(q * math.copysign(1, scale), k, v, mask.to(dtype), scale=abs(scale))
        found = {"out": out, "lse": lse}
        if self.backward:
            pulls = torch.autograd.grad([out, lse], list(floats.values()), list(map(tensor, self.cotangents)))
            found |= dict(zip(floats, pulls, strict=True))
        found = {name: x.detach().double().cpu().numpy() for name, x in found.items()}
        sides = {"out": 0, "lse": 0, "q": 0, "k": 1, "v": 1}
        return {
            name: self.stored(x, sides[name], -np.inf if name == "lse" else 0) if name in sides else x
            for name, x in found.items()
        }


_PASSED = ("page_table", "q_offsets", "kv_offsets", "q_lengths", "kv_lengths", "block_mask", "dropout_mask")


def usual_slopes(heads):
    """As the authors of ALiBi define them."""
    whole = 2 ** int(math.log2(heads))
    series = [2 ** (-8 * (at + 1) / whole) for at in range(whole)]
    return series if whole == heads else series + usual_slopes(2 * whole)[::2][: heads - whole]


def errors(case, device, compiles=False):
    """For each result: the norms of our error, of PyTorch's in the same dtype, and of the result."""
    got, want = case.run(device, compiles), case.written_out(torch.float64, "cuda" if device == "cuda" else "cpu")
    peer_device = "cuda" if device == "cuda" and "TESTS_ARE_SANITIZED" not in os.environ else "cpu"
    peer = case.written_out(getattr(torch, np.dtype(case.dtype).name), peer_device)
    assert got.keys() == want.keys()
    found = {}
    for name, exact in want.items():
        ours, finite = got[name].astype(np.float64), np.isfinite(exact)
        assert ours.shape == exact.shape, name
        np.testing.assert_array_equal(ours[~finite], exact[~finite], err_msg=name)
        assert np.isfinite(ours[finite]).all(), f"{name} is not finite at {np.argwhere(finite & ~np.isfinite(ours))[0]}"
        found[name] = [
            np.linalg.norm(x) for x in (ours[finite] - exact[finite], peer[name][finite] - exact[finite], exact[finite])
        ]
    return found


def assert_accurate(case, device, compiles=False):
    """Where PyTorch's error is itself a matter of luck, as in a few sums over all scores, the bound is the dtype's."""
    found = errors(case, device, compiles)
    single, own = (float(ml_dtypes.finfo(dtype).eps) for dtype in (np.float32, case.dtype))
    pull = np.linalg.norm(case.cotangents[0].astype(np.float64))
    for name, (ours, theirs, size) in found.items():
        if name == "lse":
            allowed = 4 * single * (size + math.sqrt(math.prod(case.grid[:3])))
        else:
            allowed = 2 * theirs if name in ("out", "q", "k", "v", "bias") else max(2 * theirs, own * max(size, pull))
        assert ours <= allowed, f"{name} errs by {ours:.3g}, and in PyTorch by {theirs:.3g}, of {size:.3g}: {case}"
