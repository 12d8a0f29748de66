"""PyTorch's grad mode, for code that must work without PyTorch and never imports it."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any


def has_torch() -> bool:
    return sys.modules.get("torch") is not None


# As torch.compiler.assume_constant_result marks it. Tracing it would walk sys.modules while that grows.
vars(has_torch)["_dynamo_marked_constant"] = True


def is_grad_enabled() -> bool:
    return has_torch() and bool(sys.modules["torch"].is_grad_enabled())


def needs_gradients(arrays: Iterable[Any]) -> bool:
    return is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arrays)


def without_gradients() -> contextlib.AbstractContextManager[Any]:
    return sys.modules["torch"].no_grad() if has_torch() else contextlib.nullcontext()


def with_gradients() -> contextlib.AbstractContextManager[Any]:
    """Turning inference mode off also turns grad mode on."""
    return sys.modules["torch"].inference_mode(False) if has_torch() else contextlib.nullcontext()
