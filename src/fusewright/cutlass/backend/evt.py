"""An empty module, so that programs which import it still start. The tracer is `epilogue.trace`."""
