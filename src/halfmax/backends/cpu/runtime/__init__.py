"""The thread pool, and the entry points that Python and XLA call."""
