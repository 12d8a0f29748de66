"""The tracer's refusals.

Programs match upstream's by the name of the class and by the message, so ours have those, and give the way out
as a note.
"""

from __future__ import annotations

import builtins

from fusewright.ir.errors import FusewrightError


class _Noted(FusewrightError):
    def noting(self, way_out: str) -> _Noted:
        self.add_note(way_out)
        return self


class SyntaxError(_Noted, builtins.SyntaxError):
    """The source is not a valid epilogue."""


class RuntimeError(_Noted, builtins.RuntimeError):
    """The epilogue does not suit its examples."""
