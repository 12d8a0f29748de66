"""The elementwise ops. Each public one in these modules is `fw.<name>`; docs/adding-an-op.md says how to add one."""

from fusewright.ops.elementwise.arithmetic import *  # noqa: F403
from fusewright.ops.elementwise.functions import *  # noqa: F403
from fusewright.ops.elementwise.logic import *  # noqa: F403


def __getattr__(name: str) -> list[str]:
    """Gives `__all__`. A type checker would take a computed one to be empty, but with none it follows the stars."""
    if name != "__all__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    ops = (key for key, value in globals().items() if getattr(value, "__module__", "").startswith(f"{__name__}."))
    return sorted(ops)
