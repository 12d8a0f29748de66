"""The back ends. Each owns its targets, lowering passes, intrinsics, compiler and driver."""
