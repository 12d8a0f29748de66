"""The fixtures that this folder's tests share."""

from tests.api.support import no_compiler, plans  # noqa: F401
