"""The frontend's own exception."""

from fusewright.ir.errors import FusewrightError


class cudnnGraphNotSupportedError(FusewrightError):
    """The graph is well formed, but cannot be run."""
