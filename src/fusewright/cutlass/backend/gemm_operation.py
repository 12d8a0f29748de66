"""Only for importing."""

from fusewright.cutlass.backend._absent import Absent as _Absent

GemmArguments, GemmOperationUniversal = _Absent("GemmArguments"), _Absent("GemmOperationUniversal")
