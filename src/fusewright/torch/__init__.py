"""The back end of `torch.compile(backend="fusewright")`. The names here are public; the modules are not."""

try:
    import torch as _  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError('fusewright.torch needs PyTorch: pip install "torch>=2.11"', name="torch") from None

from fusewright.torch import internals

with internals.required():
    from fusewright.torch.compiler import backend
    from fusewright.torch.explanation import Explanation, explain, profile
    from fusewright.torch.report import Fallback

__all__ = ["Explanation", "Fallback", "backend", "explain", "profile"]
