"""The CPU target: each kernel becomes a function for one thread, which calls the executor."""
