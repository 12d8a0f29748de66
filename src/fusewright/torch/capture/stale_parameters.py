"""Before torch 2.13, Dynamo skips a parameter's guard while its module holds the same object, even with new `data`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.ir.errors import ArgumentError
from fusewright.torch.capture.input_overlap import is_symbolic
from fusewright.torch.runtime.matching import picker, same_layouts


def _outline(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)} on {x.device}"


def refusing_stale_parameters(
    compiled: Callable[..., Any], graph: fx.Graph, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """The function, but it raises for a parameter whose dtype, shape or device is not the one that was traced."""
    examples = [node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")]
    positions = [
        at
        for at, (x, example) in enumerate(zip(inputs, examples, strict=False))
        if type(x) is torch.nn.Parameter and torch.is_tensor(example) and not is_symbolic(example)
    ]
    if torch.__version__ >= (2, 13) or not positions:
        return compiled
    pick = picker(positions)
    traced, fits = list(map(_outline, pick(inputs))), same_layouts(pick(inputs))

    def call(*args: Any) -> Any:
        nonlocal fits
        parameters = pick(args)
        if not fits(*parameters):  # other strides or another grad mode do no harm
            for old, new in zip(traced, map(_outline, parameters), strict=True):
                if old != new:
                    raise ArgumentError(
                        f"a parameter was compiled as {old}, but its data is now {new}. This release of PyTorch does "
                        "not notice that, and keeps the old graph. Call torch.compiler.reset() after such a change."
                    )
            fits = same_layouts(parameters)
        return compiled(*args)

    return torch._dynamo.disable(call)  # type: ignore[no-any-return]
