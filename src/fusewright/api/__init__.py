"""Our own front end: `jit` and `check`, schedules by hand, and saved plans."""
