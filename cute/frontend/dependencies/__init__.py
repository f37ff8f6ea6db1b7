"""What a trace depended on, which decides whether a later call can reuse it."""
