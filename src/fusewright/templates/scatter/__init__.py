"""Scatters with a reduction that need no sort, since one warp or thread owns all the targets of its values."""
