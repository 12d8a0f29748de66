"""What the frontend calls experimental."""

from fusewright.cudnn.experimental import ops

__all__ = ["ops"]
