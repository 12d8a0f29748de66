"""A classifier's loss, from logits that exist only a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import ArgumentError, DTypeError, ShapeError
from fusewright.ops import casts, indexing, linalg, number, quick, reductions, views
from fusewright.ops.array import Array, as_array, described
from fusewright.ops.creation import iota, zeros, zeros_like
from fusewright.ops.elementwise import where
from fusewright.ops.nn import log_softmax_parts
from fusewright.ops.trace import current, differentiated, guards, operation

__all__ = ["linear_cross_entropy"]

#: Smaller chunks of logits would save little, and more would take long to plan.
_LEAST_ELEMENTS, _MOST_CHUNKS = 1 << 22, 40
#: The weight's size over a chunk's. The chunks of tokens are freed before the weight's gradient is allocated.
_SHARES = {"tokens": 2, "classes": 8}
_TILE = 128


@dataclass(frozen=True)
class _Classifier:
    x: Array
    weight: Array
    bias: Array | None
    targets: Array  # a column of them, in range

    def chunks(self, name: str) -> Iterator[slice]:
        tokens, classes = (guards().value(item.extents[0]) for item in (self.x, self.weight))
        length, across = (self.x.extents[0], classes) if name == "tokens" else (self.weight.extents[0], tokens)
        share = guards().value(ix.product(self.weight.extents)) // _SHARES[name]
        size = max(share, tokens * classes // _MOST_CHUNKS, _LEAST_ELEMENTS) // across
        size = max(_TILE, size // _TILE * _TILE)
        count = guards().fix(ix.ceil_div(length, size))
        return (slice(at * size, (at + 1) * size if at + 1 < count else None) for at in range(count))

    def logits(self, tokens: slice, classes: slice) -> Array:
        """A chunk of the logits, rounded as a linear layer would round them."""
        total = linalg.matmul(self.x[tokens], self.weight[classes].T, dtype=dt.compute_dtype(self.x.dtype))
        return casts.convert(total if self.bias is None else total + casts.widen(self.bias[classes]), self.x.dtype)

    def is_target(self, tokens: slice, classes: slice) -> Any:
        return casts.convert(iota(self.weight.extents[:1], 0)[classes], dt.int32) == self.targets[tokens]

    def logit_gradients(self, logits: Array, tokens: slice, classes: slice, row_max: Array, log_sum: Array) -> Array:
        """The gradient of each token's loss with respect to its logits."""
        probabilities = quick.decay(casts.widen(logits) - row_max - log_sum)
        return where(self.is_target(tokens, classes), probabilities - 1, probabilities)

    def losses(self, counts: Array) -> Array:
        everything, parts = slice(None), []
        for tokens in self.chunks("tokens"):
            logits = self.logits(tokens, everything)
            row_max, log_sum = log_softmax_parts(logits, 1)
            chosen = reductions.sum(where(self.is_target(tokens, everything), casts.widen(logits), 0), 1, keepdims=True)
            of_logits = casts.convert(self.logit_gradients(logits, tokens, everything, row_max, log_sum), self.x.dtype)
            parts.append((log_sum - (chosen - row_max), row_max, log_sum, linalg.matmul(of_logits, self.weight)))
        losses, *residuals = (views.concat(list(column)) for column in zip(*parts, strict=True))
        losses = where(counts, losses, 0)
        current().residuals += (x.node for x in residuals)
        given = [x for x in (self.x, self.weight, self.bias) if x is not None]
        reads = [self.targets, counts, *residuals]
        differentiated([losses], given, lambda g: self.gradients(g, counts, *residuals)[: len(given)], reads)
        return losses

    def gradients(self, g: Array, counts: Array, row_max: Array, log_sum: Array, x_gradients: Array) -> list[Array]:
        everything, of_weight, of_bias = slice(None), zeros_like(self.weight), []
        for classes in self.chunks("classes"):
            logits = self.logits(everything, classes)
            logit_gradients = self.logit_gradients(logits, everything, classes, row_max, log_sum)
            of_logits = casts.convert(where(counts, logit_gradients * g, 0), self.x.dtype)
            of_weight[classes] = linalg.matmul(of_logits.T, self.x)
            of_bias.append(reductions.sum(casts.widen(of_logits), 0))
        return [where(counts, casts.widen(x_gradients) * g, 0), of_weight, views.concat(of_bias)]


@operation
def linear_cross_entropy(
    x: Any, weight: Any, targets: Any, /, bias: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Array:
    """The cross-entropy of the logits x @ weight.T + bias, in float32 or wider. They are never all in memory.

    x is [..., H], weight [classes, H], and targets [...] integers. Those equal to `ignore_index` have no loss, and
    do not count in the "mean". The other reductions are "sum" and "none".
    """
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    (x, weight), targets = linalg.promoted("linear_cross_entropy", x, weight), as_array(targets)
    bias = None if bias is None else as_array(bias)
    are_integers = targets.dtype.kind in "iu" and number.is_integer(ignore_index)
    if x.dtype.kind != "f" or x.dtype.bits < 16 or not are_integers:
        raise DTypeError(
            "linear_cross_entropy takes floats of 16 bits or more, and integers for targets and ignore_index; "
            f"got {x.dtype} and {targets.dtype}. Convert with fw.astype first."
        )
    has_classes = weight.ndim == 2 and weight.extents[0] != 0
    fits = has_classes and views.same_extents(x.extents, (*targets.extents, weight.extents[1]))
    if not fits or not (bias is None or views.same_extents(bias.extents, weight.extents[:1])):
        given = ", ".join(str(described(item.extents)) for item in (x, weight, targets, bias) if item is not None)
        raise ShapeError(f"linear_cross_entropy takes shapes [..., H], [classes, H], [...] and [classes], got {given}.")
    tokens = ix.product(targets.extents)
    column = casts.convert(views.reshaped(targets, (tokens, 1)), dt.int64)
    counts = column != ignore_index
    safe, _ = indexing.in_range(where(counts, column, 0), weight.extents[0], wraps=False)
    rows = views.reshaped(x, (tokens, weight.extents[1]))
    classifier = _Classifier(rows, weight, bias, casts.convert(safe, dt.int32))
    losses = classifier.losses(counts) if tokens != 0 else zeros((0, 1), dtype=dt.compute_dtype(x.dtype))
    if reduction == "none":
        return views.reshaped(losses, targets.extents).copy()
    total = reductions.sum(losses)
    return total if reduction == "sum" else total / reductions.sum(counts)
