"""PyTorch's grad mode, for code that must work without PyTorch and never imports it."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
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


@contextlib.contextmanager
def with_gradients() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if has_torch():
            stack.enter_context(sys.modules["torch"].inference_mode(False))
            stack.enter_context(sys.modules["torch"].enable_grad())
        yield
