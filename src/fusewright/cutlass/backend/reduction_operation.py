"""Placeholders, so that programs which import these names still start."""

from fusewright.cutlass.backend._absent import Absent as _Absent

ReductionArguments, ReductionOperation = _Absent("ReductionArguments"), _Absent("ReductionOperation")
