"""lower-to-cute, and the thread-level code that the rules of several ops share."""
