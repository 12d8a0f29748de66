"""The keys of our entries in AOTAutograd's cache.

A key holds everything that AOTAutograd's graphs depend on. Where that includes Python which is neither PyTorch's nor
ours, such as a custom op's derivative or a tensor subclass's dispatch, there is no key, and the graph is traced again.
Shape guards are not in the key: AOTAutograd keeps them in the entry, and adds them to Dynamo's on a hit.

PyTorch's own key would serve Inductor's entries too, and it leaves out much that we depend on, such as which inputs
share memory and which attention kernels are enabled. Computing it also imports Inductor's code generators.
"""

import contextlib
import enum
import hashlib
import operator
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_node_safe
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.backends import cuda, cudnn, mkldnn
from torch.fx.experimental import _config as shape_config

from fusewright.plan.cache import source_digest
from fusewright.plan.saved.cached import Unstorable
from fusewright.torch.fx_utils import held_tensors
from fusewright.torch.metadata import device_of, leaves
from fusewright.torch.options import Options
from fusewright.torch.saved.values import HIGHER_ORDER_OPS

_NAMESPACES = ("aten", "prims", "fusewright", "_c10d_functional", "_c10d_functional_autograd")
_PACKAGES = ("torch", "_operator", "math", "builtins")
#: Dynamo's graphs enter and leave contexts through these. PyTorch's list of safe functions lacks them.
_CONTEXTS = (
    "_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode", "_sdpa_kernel",
    "_backend_from_string",
)  # fmt: skip
#: The repr of these says all about them.
_LITERALS = (
    bool, int, float, complex, str, types.NoneType, types.EllipsisType, torch.dtype, torch.device, torch.layout,
    torch.memory_format, fx.Node,
)  # fmt: skip
_INPUT_TYPES = {torch.Tensor, torch.nn.Parameter, FakeTensor, torch.SymInt, int}


def _op_name(op: Any) -> str:
    namespace, _, name = str(op).partition(".")
    if namespace not in _NAMESPACES:
        raise Unstorable(f"it calls the custom op {op}, whose derivative and fake kernel may change.")
    if namespace == "fusewright" and name.partition(".")[0] == "call":
        raise Unstorable("it calls a fw.jit function, which only this process has.")
    return str(op)


def _function_name(node: fx.Node) -> str:
    function = node.target
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return _op_name(function)
    if isinstance(function, torch._ops.HigherOrderOperator):
        if function.name() not in HIGHER_ORDER_OPS:
            raise Unstorable(f"it calls {function.name()}, which may refer to objects of this process.")
        return str(function.name())
    module = getattr(function, "__module__", None) or ""
    if module.startswith("fusewright.") or function is torch.autograd.function.FunctionCtx:
        return str(_literal(function))
    own = getattr(function, "__name__", type(function).__name__)
    name, is_named = f"{module}.{own}", getattr(sys.modules.get(module), own, None) is function
    if module.partition(".")[0] in _PACKAGES and (is_named or isinstance(function, types.BuiltinFunctionType)):
        if own in _CONTEXTS:
            return name
        with contextlib.suppress(BypassAOTAutogradCache, AttributeError):
            check_node_safe(node)  # PyTorch lists those of its functions that read no global state
            return f"{name} {function.__qualname__}"
    raise Unstorable(f"it calls {name}, whose effect may differ in another process.")


def _literal(value: Any) -> Any:
    is_enum = isinstance(value, enum.Enum) or hasattr(type(value), "__members__")  # the latter is one of pybind11's
    if type(value) in _LITERALS or (is_enum and type(value).__module__.startswith("torch")):
        return value
    if isinstance(value, torch._ops.OpOverload):
        return _op_name(value)
    if isinstance(value, types.FunctionType) and value.__module__.startswith("fusewright."):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__module__, value.__qualname__, fx.node.map_aggregate(cells, _literal)
    is_builtin = isinstance(value, types.BuiltinFunctionType) and value.__module__ == "torch"
    if is_builtin or value is torch.autograd.function.FunctionCtx:
        return value.__module__, value.__qualname__
    raise Unstorable(f"one of its calls takes a {type(value).__name__}, which may differ in another process.")


def _lines(module: fx.GraphModule, held: Mapping[int, int]) -> Iterator[str]:
    """`held` has the position of each of the module's tensors among AOTAutograd's inputs, by the tensor's id."""
    if "_checkpoint_context_fn" in module.meta or hasattr(module, "saved_tensors_hooks_pack_0"):
        raise Unstorable("a function of the user's decides what it saves for the backward pass.")
    for node in module.graph.nodes:
        target = node.target
        if node.op == "call_function":
            target = _function_name(node)
        elif node.op == "call_module":
            raise Unstorable("it calls a module that Dynamo has not traced.")
        elif node.op == "get_attr":
            attribute = operator.attrgetter(target)(module)
            if isinstance(attribute, fx.GraphModule):
                yield from _lines(attribute, {})
            elif id(attribute) in held:
                target = held[id(attribute)]
            else:
                raise Unstorable("it holds a constant that Dynamo does not guard.")
        notes = {key: x for key, x in node.meta.items() if key in ("custom", "recompute") or "memory_budget" in key}
        yield repr((node.op, node.name, target, fx.node.map_aggregate((node.args, node.kwargs, notes), _literal)))


def _devices(module: fx.GraphModule) -> Iterator[Any]:
    examples = leaves([node.meta.get("example_value") for node in module.graph.nodes], torch.Tensor)
    if subclasses := set(map(type, examples)) - _INPUT_TYPES:
        raise Unstorable(f"it makes a {subclasses.pop().__name__}, whose behaviour may differ in another process.")
    for device in sorted({x.device for x in examples}, key=str):
        if device.type not in ("cpu", "cuda", "meta") or (device.type == "cuda" and torch.version.hip):
            raise Unstorable(f"a tensor is on {device}.")
        if device.type != "meta":
            yield device, device_of(device).target
        if device.type == "cuda":
            yield torch.cuda.current_device(), torch.cuda.get_device_name(device)
            with contextlib.suppress(RuntimeError):  # a cuDNN that does not fit PyTorch stops only the ops that use it
                yield cudnn.version()


def _settings() -> Iterator[Any]:
    """PyTorch's global state, as far as tracing or our choice of kernels reads it."""
    yield torch.__version__, torch.version.git_version, torch.version.cuda, torch.backends.cpu.get_cpu_capability()
    yield torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()
    yield torch.get_default_dtype(), torch.get_default_device(), torch.is_autocast_cache_enabled()
    yield [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    yield torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    yield torch.utils.deterministic.fill_uninitialized_memory
    precisions = (x.fp32_precision for x in (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv))
    yield [name.replace("none", "ieee") for name in precisions]  # "none" is the same, before anything has set it
    yield cuda.matmul.allow_fp16_reduced_precision_reduction, cuda.matmul.allow_bf16_reduced_precision_reduction
    yield cuda.matmul.allow_fp16_accumulation, cuda.fp16_bf16_reduction_math_sdp_allowed()
    yield cudnn.enabled, cudnn.benchmark, cudnn.deterministic, mkldnn.enabled, mkldnn.deterministic
    yield cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()
    yield torch._C._get_sdp_priority_order(), torch.compiler.config.cache_key_tag
    for settings in (config, shape_config):
        found = settings.get_config_copy()
        if any(map(callable, found.values())):
            raise Unstorable("one of AOTAutograd's settings is a function.")
        yield sorted(found.items())


def of_graph(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str:
    """The part of the key that does not need AOTAutograd's fake inputs. Raises Unstorable if there can be none."""
    context = TracingContext.try_get()
    if context is None or context.fake_mode is None or context.fake_mode.shape_env is None:
        raise Unstorable("it does not come from Dynamo.")
    if context.fakify_first_call or torch._dynamo.compiled_autograd.in_compiled_autograd_region:
        raise Unstorable("it is a part of DDP's or of compiled autograd's graph.")
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        raise Unstorable("a transform or forward-mode differentiation is active.")
    held = held_tensors(module)
    if others := set(map(type, (*held, *inputs))) - _INPUT_TYPES:
        raise Unstorable(f"it takes a {others.pop().__name__}, whose behaviour may differ in another process.")
    parts = source_digest(), options, context.fake_mode.shape_env.settings, *_settings(), *_devices(module)
    lines = _lines(module, {id(x): position for position, x in enumerate(held)})
    return hashlib.sha256("\n".join([repr(parts), *lines]).encode(errors="surrogatepass")).hexdigest()


def _described(x: Any, storages: dict[int, int]) -> Any:
    if isinstance(x, torch.SymInt):
        return x, x.node.hint is None, x.node.shape_env.bound_sympy(x.node.expr)
    if type(x) is int:
        return x
    if type(x) is not FakeTensor or x.layout is not torch.strided or x.is_nested:
        raise BypassAOTAutogradCache("an input is not plain strided memory.")
    memory = storages.setdefault(x.untyped_storage()._cdata, len(storages)), x.storage_offset(), x._base is None
    flags = x.requires_grad, x.is_leaf, x.is_inference(), x.is_conj(), x.is_neg(), x.is_leaf and x.grad_dtype
    return x.dtype, x.device, x.shape, x.stride(), memory, flags


def whole(graph_key: str, _module: Any, inputs: Sequence[Any], aot_config: Any, *_: Any) -> tuple[str, list[str]]:
    """With its first argument bound, it stands in for AOTAutograd's `autograd_cache_key`."""
    storages: dict[int, int] = {}
    text = repr((graph_key, aot_config.static_input_indices, [_described(x, storages) for x in inputs]))
    return f"fusewright{hashlib.sha256(text.encode()).hexdigest()[:40]}", []
