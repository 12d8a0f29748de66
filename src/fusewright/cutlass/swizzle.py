"""Orders of tiles, for a plan's `swizzling_functor`."""

from fusewright.cutlass.library import SwizzlingFunctor as _Functor

IdentitySwizzle1 = _Functor.Identity1
IdentitySwizzle2 = _Functor.Identity2
IdentitySwizzle4 = _Functor.Identity4
IdentitySwizzle8 = _Functor.Identity8
HorizontalSwizzle = _Functor.Horizontal
ThreadblockSwizzleStreamK = _Functor.StreamK
