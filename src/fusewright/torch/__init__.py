"""The back end of `torch.compile(backend="fusewright")`. The names here are public; the modules are not.

A graph passes through `capture` (Dynamo's graph to ATen), `partition` (forward and backward, then regions and
fallbacks) and `runtime`. `lowering` has the ATen ops. `compiler.py` and `aot.py` drive those steps.
"""

try:
    import torch as _  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError('fusewright.torch needs PyTorch: pip install "torch>=2.11"', name="torch") from None

from fusewright.torch import contexts

with contexts.needing_internals():
    from fusewright.torch.compiler import backend
    from fusewright.torch.explanation import Explanation, explain, profile
    from fusewright.torch.report import Fallback

__all__ = ["Explanation", "Fallback", "backend", "explain", "profile"]
