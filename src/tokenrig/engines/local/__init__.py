"""Our scheduler, the worker process that runs it, and its backends."""
