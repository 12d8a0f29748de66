"""The back end of `torch.compile(backend="fusewright")`. The names here are public; the modules are not."""

from fusewright.torch.compiler import backend
from fusewright.torch.explanation import Explanation, explain, profile
from fusewright.torch.report import Fallback

__all__ = ["Explanation", "Fallback", "backend", "explain", "profile"]
