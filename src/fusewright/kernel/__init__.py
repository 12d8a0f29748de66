"""The kernel IR, its builder, and the lowering of schedules to it."""
