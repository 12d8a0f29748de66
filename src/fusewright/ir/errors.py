"""Every refusal. Each message names what was given, the rule, and a way out."""


class FusewrightError(Exception):
    """The base of every error that fusewright raises on purpose."""


class DTypeError(FusewrightError, TypeError):
    """A dtype is unsupported, or does not suit the op."""


class ShapeError(FusewrightError, ValueError):
    """Shapes or axes do not suit the op."""


class ArgumentError(FusewrightError, TypeError, ValueError):
    """An argument cannot be used as given: its type, value, device or overlap with another."""


class Deferred(ArgumentError):
    """A framework must see this call: to record its gradient, or, if it `traces`, to put it in a graph."""

    traces = False


class TracingError(FusewrightError, TypeError):
    """The traced function did something that a graph cannot express."""


class ScheduleError(FusewrightError, ValueError):
    """A schedule would not compute its fusion, or does not fit the target."""


class OutOfRangeError(FusewrightError, IndexError):
    """An index lies outside its axis."""


class DivisionError(FusewrightError, ZeroDivisionError):
    """An integer was divided by zero."""


class ToolchainError(FusewrightError, RuntimeError):
    """A compiler, driver or package is missing or failed."""


class MismatchError(FusewrightError, AssertionError):
    """A compiled function disagrees with the reference."""
