"""Placeholders, so that programs which import these names still start."""

from fusewright.cutlass.backend._absent import Absent as _Absent

GemmArguments, GemmOperationUniversal = _Absent("GemmArguments"), _Absent("GemmOperationUniversal")
