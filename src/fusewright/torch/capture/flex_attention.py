"""Replaces PyTorch's higher-order op `flex_attention` with our attention.

This must happen before AOTAutograd, which would trace the score function on a score of the queries' dtype. Eager and
our kernels give it a float32 score.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx

from fusewright.ir.attention import MAX_HEAD_SIZE
from fusewright.ops.attention.scores import FULL_BLOCK, PARTIAL_BLOCK
from fusewright.torch import custom_ops
from fusewright.torch.lowering.registry import Unsupported
from fusewright.torch.metadata import SYMBOLIC, hint_or_estimate, leaves, mapped, metadata_of
from fusewright.torch.partition.fusibility import Fusibility
from fusewright.torch.report import FATAL_ERRORS, first_line
from fusewright.torch.score_functions import ScoreFunctions

aten = torch.ops.aten
#: The block size that PyTorch uses when the call has no block mask.
_NO_BLOCKS = 1 << 30
_LOOPS = ("scan", "while_loop")
_INDEXING = (operator.getitem, aten.index, aten.index.Tensor)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


class _ScoreMod(fx.Interpreter):  # type: ignore[misc]
    """Runs a score function, and makes a leaf of each element that it reads from a tensor that needs a gradient."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.reads: list[Any] = []

    def run_node(self, node: fx.Node) -> Any:
        if node.target == "item" and isinstance(_example(node), torch.SymFloat):
            return float(_example(node))  # Dynamo guards the graph on this value
        whole = [
            x for x in map(self.env.get, node.all_input_nodes) if torch.is_tensor(x) and x.ndim and x.requires_grad
        ]
        result = super().run_node(node)
        if not torch.is_tensor(result) or not result.requires_grad or node.op == "output":
            return result
        if whole and node.target not in _INDEXING:
            raise Unsupported("its score_mod does more than index a captured tensor that needs a gradient.")
        if result.ndim or not (whole or (node.op == "placeholder" and result.is_leaf)):
            return result
        self.reads.append(result.detach().requires_grad_())
        return self.reads[-1]


def _traced(score_mod: fx.GraphModule, mask_mod: fx.GraphModule, score: Any, captured: Sequence[Any]) -> fx.GraphModule:
    """Both functions and the derivative as one ATen graph. `captured` has the score's values, and then the mask's."""
    count = len(score_mod.graph.find_nodes(op="placeholder")) - 5
    order = sorted(range(len(captured)), key=lambda at: not torch.is_tensor(captured[at]))

    def functions(score: Any, cotangent: Any, b: Any, h: Any, i: Any, j: Any, *rest: Any) -> list[Any]:
        values, scoring = [rest[order.index(at)] for at in range(len(rest))], _ScoreMod(score_mod)
        with TransformGetItemToIndex():
            new = scoring.run(score.clone(), b, h, i, j, *values[:count]).float()
            mask = _ScoreMod(mask_mod).run(b, h, i, j, *values[count:])
        if not new.requires_grad:
            return [new, mask, None]
        sources = [score, *scoring.reads]
        of_score, *of_reads = torch.autograd.grad(new, sources, cotangent.expand_as(new), allow_unused=True)
        pairs = [pair for pair in zip(scoring.reads, of_reads, strict=True) if pair[1] is not None]
        return [new, mask, of_score, *(x for pair in pairs for x in pair)]

    with score.fake_mode, torch.inference_mode(False), torch.enable_grad(), torch._C._DisableAutocast():
        others = [score.new_empty((), dtype=x) for x in (torch.float32, *[torch.int32] * 4)]
        inputs = [score, *others, *(captured[at] for at in order)]
        module = make_fx(functions)(*inputs)
        if any(node.target._schema.is_mutable for node in module.graph.nodes if hasattr(node.target, "_schema")):
            with torch.no_grad():
                module = make_fx(torch.func.functionalize(module))(*inputs)
    module.graph.eliminate_dead_code()
    return module


def _block_codes(lists: Sequence[Any], columns: Any) -> Any:
    """The codes of a `BlockTable`, from the counts and the indices of a BlockMask's partial and full blocks."""
    table = lists[1].new_zeros((*lists[1].shape[:-1], columns))
    for code, counts, indices in zip((PARTIAL_BLOCK, FULL_BLOCK), lists[::2], lists[1::2], strict=True):
        if indices is not None:
            places = indices.clamp(0, columns - 1)
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            codes = (is_listed & (places == indices)).to(table.dtype) * code
            table = table.scatter_reduce(-1, places.long(), codes, "amax")
    return table.view(*[1] * (4 - table.ndim), *table.shape)


def _attend(
    qkv: Sequence[Any], block_mask: Sequence[Any], scale: Any, captured: Sequence[Any], functions: str, form: Any
) -> tuple[Any, Any, Any]:
    """What the higher-order op returns. `form` is the output's dtype, and the factor of the statistics."""
    (dtype, factor), block_size = form, list(map(int, block_mask[-2:]))
    q, k, v = (x.to(torch.bfloat16 if dtype.itemsize == 1 else dtype) for x in qkv)
    k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    codes = None
    if block_size != [_NO_BLOCKS] * 2:
        codes = _block_codes(block_mask[2:6], (k.shape[2] + block_size[1] - 1) // block_size[1])
    tensors, numbers = [x for x in captured if torch.is_tensor(x)], [x for x in captured if not torch.is_tensor(x)]
    out, lse, greatest, *_ = custom_ops.FLEX_ATTENTION(functions, q, k, v, tensors, numbers, codes, block_size, scale)
    return out.to(dtype), lse * factor, greatest * factor


def _require_supported(out: Any, qkv: Sequence[Any], captured: Sequence[Any]) -> None:
    q, k, v = qkv
    if any(
        type(x) is not FakeTensor or torch._C._functorch.is_functorch_wrapped_tensor(x)
        for x in (out, *qkv, *leaves(captured, torch.Tensor))
    ):
        raise Unsupported("it has a tensor subclass, or is inside a torch.func transform.")
    is_autocast = out.dtype != q.dtype
    if out.itemsize > 4 or not (is_autocast or all(x.dtype == q.dtype or x.itemsize == 1 for x in (k, v))):
        raise Unsupported(f"our attention does not take q, k and v of {q.dtype}, {k.dtype} and {v.dtype}.")
    if max(q.shape[3], v.shape[3]) > MAX_HEAD_SIZE:
        raise Unsupported(f"our attention takes head sizes up to {MAX_HEAD_SIZE}.")
    if any(x.device != q.device and (x.ndim or x.requires_grad) for x in leaves(captured, torch.Tensor)):
        raise Unsupported("it captures a tensor on another device.")


def _try_lowering(args: Sequence[Any], like: Any) -> None:
    """Raises Unsupported unless our kernels can run the call, while PyTorch's op can still take its place."""
    with like.fake_mode, torch.no_grad():
        graph = make_fx(lambda *values: _attend(*values, *args[4:]))(*args[:4]).graph
    (call,) = graph.find_nodes(op="call_function", target=custom_ops.FLEX_ATTENTION)
    values = mapped(_example, (call.args, call), fx.Node)
    given, results = mapped(metadata_of, mapped(hint_or_estimate, values, SYMBOLIC), torch.Tensor)
    Fusibility(_example).lower(call.target, given, {}, results)


def _stand_in(x: Any, like: Any, needs_gradient: bool) -> Any:
    """A new fake tensor with the layout of x, on the device of `like`."""
    with like.fake_mode, torch.inference_mode(False):
        new = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=like.device)
        return new.requires_grad_(needs_gradient and x.is_floating_point())


def _arguments(module: fx.GraphModule, node: fx.Node, is_in_loop: bool) -> tuple[Any, ...]:
    q, k, v, score_mod, (*block_mask, mask_mod), scale, kernel_options, of_score, of_mask = node.args
    given = [q, k, v], block_mask, scale, [*of_score, *of_mask]
    examples, out = mapped(_example, given, fx.Node), _example(node)[0]
    _require_supported(out, examples[0], examples[3])
    # Dynamo's values say which tensors need gradients, except for those that a loop carries.
    may_need_more = torch.is_grad_enabled() and (is_in_loop or "example_value" not in node.meta)
    score = _stand_in(torch.empty((), dtype=torch.float32), out, may_need_more or out.requires_grad)

    def stand_in(x: Any) -> Any:
        return _stand_in(x, out, may_need_more or (out.requires_grad and x.requires_grad))

    score_mod, mask_mod = (module.get_submodule(x.target) for x in (score_mod, mask_mod))
    functions = ScoreFunctions.of(_traced(score_mod, mask_mod, score, mapped(stand_in, examples[3], torch.Tensor)))
    is_natural = kernel_options.get("BACKEND") == "FLASH" and torch.__version__ >= "2.13"
    constants = functions.encoded(), (out.dtype, 1.0 if is_natural else 1 / math.log(2))
    _try_lowering((*examples, *constants), out)
    return *given, *constants


def replace_flex_attention(module: fx.GraphModule, is_in_loop: bool = False) -> None:
    """A call that we refuse stays as it is, with the reason among the annotations that tracing passes on."""
    for node in module.graph.nodes:
        if not isinstance(node.target, torch._ops.HigherOrderOperator):
            continue
        attributes = [x for x in node.all_input_nodes if x.op == "get_attr"]
        if node.target.name() != "flex_attention":
            bodies = (operator.attrgetter(x.target)(module) for x in attributes)
            for body in (body for body in bodies if isinstance(body, fx.GraphModule)):
                replace_flex_attention(body, is_in_loop or node.target.name() in _LOOPS)
            continue
        try:
            node.args, node.target = _arguments(module, node, is_in_loop), _attend
        except FATAL_ERRORS:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, Unsupported) else f"it could not be traced: {first_line(error)}"
            node.meta["custom"] = node.meta.get("custom", {}) | {custom_ops.REASON: reason}
        for attribute in attributes:
            if not attribute.users:
                module.graph.erase_node(attribute)
