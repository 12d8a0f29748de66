"""Only for importing."""

from fusewright.cutlass.backend._absent import Absent as _Absent

ReductionArguments, ReductionOperation = _Absent("ReductionArguments"), _Absent("ReductionOperation")
