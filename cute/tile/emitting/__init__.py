"""Writing a planned kernel in the thread-level language."""
