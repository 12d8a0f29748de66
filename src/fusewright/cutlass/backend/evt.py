"""Only for importing. The tracer is `epilogue.trace`."""
